"""What an HTTP reply means for a retry."""

import re
import time
from datetime import UTC
from typing import Any

from seqctl.errors import NonRetryableError, RetryAfterError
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


def classify_status(status: int, retry_after: object, *, idempotent: bool, detail: str = "") -> None:
    """Return for a success; otherwise raise the error that gives the right retry."""
    if 200 <= status < 300 or (status == 409 and idempotent):
        return
    message = f"HTTP {status}{detail}"
    if status in (429, 503) and (delay_ms := parse_retry_after(retry_after)) is not None:
        raise RetryAfterError(delay_ms, message)
    if 400 <= status < 500 and status not in (408, 429):
        raise NonRetryableError(message)
    raise HTTPError(message)


def classify_response(response: Any, *, idempotent: bool = False) -> None:
    """Return for a success; otherwise raise the error that gives the right retry.

    Takes a response of requests, httpx, aiohttp or urllib. Pass `idempotent=True` when the receiver honours
    idempotency keys, so that 409 means "already done". A 401 gives up: refresh the token and repeat the
    request once before calling this.
    """
    status = response.status_code if hasattr(response, "status_code") else response.status
    classify_status(status, response.headers.get("Retry-After"), idempotent=idempotent)
