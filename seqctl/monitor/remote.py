"""Asking a running seqctl or open-sequence for its health document."""

import json
from collections.abc import Callable
from typing import Any

from seqctl.errors import InvalidInputError, SeqctlError, UnreachableError
from seqctl.monitor.health import KEY_PATH, TOKEN_PATH, Thresholds, problems
from seqctl.settings import Settings

_TIMEOUT_S = 4
_MAX_REPLY_BYTES = 8 << 20


def fetch(url: str, settings: Settings, announce: Callable[[str], None]) -> dict[str, Any]:
    """The health document of a running server. `url` is its address, or one of the two endpoints."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.parse import urlsplit
    from urllib.request import Request, urlopen

    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and "@" not in parts.netloc
        )
    except ValueError:
        valid = False
    if not valid:
        raise InvalidInputError("--url takes an address like http://localhost:8080, with no password in it.")
    path = parts.path.rstrip("/")
    if not path.endswith((KEY_PATH, TOKEN_PATH)):
        path += TOKEN_PATH if settings.admin_token or not settings.admin_key else KEY_PATH
    by_token = path.endswith(TOKEN_PATH)
    variable, secret = (
        ("SEQ_ADMIN_TOKEN", settings.admin_token) if by_token else ("SEQ_ADMIN_KEY", settings.admin_key)
    )
    if not secret:
        raise InvalidInputError(f"--url needs {variable} to be set.")
    announce(target := f"{parts.scheme}://{parts.netloc}{path}")
    request = Request(target)
    request.add_unredirected_header("Authorization", f"Bearer {secret}")
    try:
        with urlopen(request, timeout=_TIMEOUT_S) as response:
            health: dict[str, Any] = json.loads(response.read(_MAX_REPLY_BYTES))["data"]
        problems(health, Thresholds(0, 0, 0, 1)), health["jobs"].items()  # raises if the shape is wrong
    except HTTPError as error:
        if error.code in (401, 403):
            raise InvalidInputError(f"{target} refused {variable}. Check its value.") from None
        failure = UnreachableError if error.code >= 500 else SeqctlError
        raise failure(f"{target} answered HTTP {error.code}. Check the server and its store.") from None
    except (OSError, HTTPException) as error:
        raise UnreachableError(f"Cannot reach {target}: {getattr(error, 'reason', error)}.") from None
    except (InvalidInputError, ValueError, LookupError, TypeError, AttributeError):
        raise SeqctlError(f"{target} did not answer with a health document. Check the URL.") from None
    return health
