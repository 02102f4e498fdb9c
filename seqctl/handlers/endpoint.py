"""Where an HTTP handler posts: the URL as it was typed, the proxy on the way, and the secrets in both."""

import re
from base64 import b64encode
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from seqctl.errors import InvalidInputError
from seqctl.policy.text import keep_secret

_PUNCTUATION = "!$%&'()*+,/:;=?@[]|"  # sent as typed; a space, a control or an accent cannot be
_WORDS = re.compile(r"[A-Za-z]?[a-z_.-]*")


class Endpoint(NamedTuple):
    url: URL
    proxy: URL | None
    secrets: tuple[str, ...]  # to mask in replies, which often quote the URL


def parse_endpoint(text: str) -> Endpoint:
    try:
        parsed, typed = URL(text), urlsplit(text)
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise ValueError
        # yarl would turn %2F into / and drop "..", which breaks a signed URL.
        path, query = quote(typed.path, _PUNCTUATION), quote(typed.query, _PUNCTUATION)
        url = URL(
            f"{parsed.scheme}://{parsed.raw_authority}{path}{'?' if query else ''}{query}", encoded=True
        )
    except ValueError:
        raise InvalidInputError(
            "http takes a URL that starts with http:// or https:// and names a host."
        ) from None
    _keep_login_secret(url)
    parts = [*path.split("/"), *(pair.split("=", 1)[-1] for pair in query.split("&"))]
    return Endpoint(url, _proxy_for(url), tuple(part for part in parts if _may_be_secret(unquote(part))))


def _may_be_secret(part: str) -> bool:
    """Nothing marks the secret part of a URL, so every part counts but a short one or a plain word."""
    return len(part) >= 14 or (len(part) >= 6 and not _WORDS.fullmatch(part))


def _keep_login_secret(url: URL) -> None:
    if url.user or url.password:
        keep_secret(url.password or url.user)
        login = f"{url.user or ''}:{url.password or ''}"
        # Also mask the login in the form that Basic authentication sends.
        keep_secret(b64encode(login.encode("latin-1", "replace")).decode())


def _proxy_for(url: URL) -> URL | None:
    """The proxy that urllib, and so the network probe, would use.

    It is looked up once: aiohttp's `trust_env` would do so in a thread for every request, and read ~/.netrc too.
    """
    given = getproxies().get(url.scheme)
    if not given or proxy_bypass(url.raw_authority.rpartition("@")[2]):
        return None
    try:
        proxy = URL(given if "://" in given else f"http://{given}")
        if proxy.scheme not in ("http", "https") or not proxy.host:
            raise ValueError
    except ValueError:
        raise InvalidInputError(
            f"{url.scheme.upper()}_PROXY must be http://host:port or https://host:port. "
            f"Correct it, or add {url.host} to NO_PROXY."
        ) from None
    _keep_login_secret(proxy)
    return proxy
