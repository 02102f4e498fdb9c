"""What an HTTP reply means for a retry."""

import re
import time
from datetime import UTC
from typing import Any

from seqctl.errors import InvalidInputError, NonRetryableError, RetryAfterError
from seqctl.policy.backoff import clamp_delay
from seqctl.policy.outcomes import PlainError

_SECONDS = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)")


class HTTPError(PlainError):
    """A reply that is worth another attempt."""


def parse_retry_after(value: object, now_ms: float | None = None) -> float | None:
    """Milliseconds to wait for a Retry-After header (seconds or an HTTP date), or None. Never raises."""
    from email.utils import parsedate_to_datetime

    try:
        text = (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip()
        if _SECONDS.fullmatch(text):
            delay = round(float(text) * 1000, 3)
        else:
            date = parsedate_to_datetime(text)
            at_ms = date.replace(tzinfo=date.tzinfo or UTC).timestamp() * 1000
            delay = round(at_ms - (time.time() * 1000 if now_ms is None else now_ms))
    except Exception:  # the date parser raises several kinds, and `value` may be anything
        return None
    delay = clamp_delay(delay)
    return int(delay) if delay == int(delay) else delay


def conflict_rule(idempotent: bool, conflict: str | None) -> str | None:
    """What a 409 means: "done", "retry", or None to give up."""
    if conflict not in (None, "done", "retry"):
        raise InvalidInputError(f'conflict must be "done" or "retry", not {conflict!r}.')
    return conflict or ("done" if idempotent else None)


def classify_status(status: int, retry_after: object, conflict: str | None, detail: str = "") -> None:
    """Return for a success; otherwise raise the error that gives the right retry."""
    if 200 <= status < 300:
        return
    message = f"HTTP {status}{detail}"
    if status == 409 and conflict:
        if conflict == "done" and retry_after is None:
            return
        # The first request with this key is still running, and may yet fail.
        raise RetryAfterError(parse_retry_after(retry_after), message)
    if status in (429, 503) and (delay_ms := parse_retry_after(retry_after)) is not None:
        raise RetryAfterError(delay_ms, message)
    if 400 <= status < 500 and status not in (408, 429):
        raise NonRetryableError(message)
    raise HTTPError(message)


def classify_response(response: Any, *, idempotent: bool = False, conflict: str | None = None) -> None:
    """Return for a success; otherwise raise the error that gives the right retry.

    Takes a response of requests, httpx, aiohttp or urllib. Pass `idempotent=True` when the receiver honours
    idempotency keys, so that a 409 without Retry-After means "already done". Pass `conflict="retry"` when its
    409 means "still running". A 401 gives up: refresh the token and repeat the request once before calling this.
    """
    status = response.status_code if hasattr(response, "status_code") else response.status
    classify_status(status, response.headers.get("Retry-After"), conflict_rule(idempotent, conflict))
