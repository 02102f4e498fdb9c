"""Errors as they are stored, shown and grouped."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqctl.policy import text
from seqctl.policy.causes import cause_of
from seqctl.policy.outcomes import describe

VARYING = {
    "url": ("https://a.example.com/v1/users/123?x=9", "http://b.example.org:8080/hooks/" + "x" * 90),
    "path": ("/v1/users/ann?page=2", "/health"),
    "host": ("a.example.com", "b.example.org"),
    "ip": ("10.0.0.7", "192.0.2.200"),
    "ip6": ("2001:db8::7", "::1"),
    "n": (123, 98765),
    "s": ("5.0", "30"),
    "email": ("ann@example.com", "bo+x@example.co.uk"),
    "at": ("0x7f3a2c1b9d50", "0x55d0c0a4e2f8"),
    "id": ("cus_NffrFeUfNVxHib", "cus_9s6XKzkNRiz8i3"),
    "uuid": ("0b8f1c1e-59f4-4d0a-9d3e-6f2f7f1d2a10", "f47ac10b-58cc-4372-a567-0e02b2c3d479"),
    "time": ("2027-01-03T04:00:00Z", "2026-12-31 23:59:59.5+01:00"),
    "file": ("/tmp/tmpab3_x9/a.pdf", "/var/data/report.csv"),
    "queued": ("2a1b3si123", "77qk0si9921"),
}
FIRST, SECOND = ({name: pair[side] for name, pair in VARYING.items()} for side in (0, 1))
MESSAGES = [
    "HTTPError: {status} Server Error: Oops for url: {url}",
    "HTTPStatusError: Server error '{status} Oops' for url '{url}'\nFor more information see {n}",
    "ClientResponseError: {status}, message='', url='{url}'",
    "HTTPError: HTTP Error {status}: Oops",
    "HTTP {status}: took {s}s",
    "SMTPRecipientsRefused: {{'{email}': ({status}, b'5.1.1 Refused')}}",
    "SMTPDataError: ({status}, b'4.3.0 Try later. {queued} - gsmtp')",
    "ConnectionError: HTTPSConnectionPool(host='{host}', port=443): Max retries exceeded with url: {path} (Caused by "
    "NewConnectionError('<urllib3.connection.HTTPSConnection object at {at}>: Failed to establish a new connection: "
    "[Errno 111] Connection refused'))",
    "ReadTimeout: HTTPSConnectionPool(host='{host}', port={n}): Read timed out. (read timeout={s})",
    "ClientConnectorError: Cannot connect to host {host}:443 ssl:default [Connect call failed ('{ip}', {n})]",
    'OperationalError: connection to server at "db" ({ip6}), port {n} failed: Connection refused',
    'OperationalError: connection to server at "{ip}", port {n} failed: timeout expired',
    'UniqueViolation: duplicate key value violates unique constraint "users_pkey"\nDETAIL:  Key (id)=({n})',
    "FileNotFoundError: [Errno 2] No such file or directory: '{file}'",
    "No such customer: '{id}' in request {uuid} at {time}",
    "Order {n} Is locked",
    "KeyError: {n}",
    "Job timed out after {n}ms",
    "{url} said: " + "a long story " * 40,
]


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: message[:40])
def test_what_varies_is_masked_but_a_status_is_not(message):
    cause = cause_of(message.format(status=503, **FIRST))
    assert cause == cause_of(message.format(status=503, **SECOND))
    assert (cause == cause_of(message.format(status=410, **FIRST))) == ("{status}" not in message)


def test_different_faults_keep_different_causes():
    errors = [message.format(status=503, **FIRST) for message in MESSAGES]
    errors += ["KeyError: 'email'", "KeyError: 'name'", "exit 1", "exit 3", "bad utf-8", "bad utf-16", None]
    assert len({cause_of(error).id for error in errors}) == len(errors)


@pytest.mark.parametrize("unit", ["a", "a.", "a@", "1.", "1m", "/a", "a-", "a:", "://a:", "token='", "a1"])
def test_a_huge_repetitive_error_is_handled_like_a_short_one(unit):
    """At this size, anything worse than linear would run into the suite's timeout."""
    error = unit * 500_000
    assert len(cause_of(error).pattern) <= 300
    assert len(text.storable(error)) <= text.MAX_ERROR_CHARS
    assert text.redact(error + " password=hunter2").endswith("***")


@pytest.mark.parametrize(
    "secret",
    [
        "postgresql://me:hunter22@db/x", "redis://:hunter22@cache", "https://me:a@hunter22@host/",
        "host=db password=hunter22 user=me", "password='a hunter22' user=me", "/x?api_key=hunter22&y=1",
        '{"access_token": "hunter22"}', "{'password': 'hunter22'}", "Authorization: Bearer hunter22",
        "{'Authorization': 'Basic hunter22=='}",
    ],
)  # fmt: skip
def test_what_is_shaped_like_a_credential_is_not_stored(secret):
    stored = describe(ValueError(secret))
    assert "hunter22" not in stored and "***" in stored


def test_a_known_secret_is_masked_in_each_spelling_and_plain_text_is_kept(monkeypatch):
    monkeypatch.setattr(text, "_secrets", ())
    text.keep_secret("p@ss/w0rd")
    assert text.redact("p@ss/w0rd or p%40ss%2Fw0rd") == "*** or ***"
    plain = "KeyError: 'token': unexpected token: Basic authentication failed at https://host:8080/a@b"
    assert text.redact(plain) == plain


@given(st.text(st.characters(exclude_categories=())), st.integers(1, 3000))
def test_any_text_can_be_stored_and_printed(part, times):
    stored = text.storable(part * times)
    assert b"\0" not in stored.encode() and len(stored) <= text.MAX_ERROR_CHARS
    shown = text.printable(part)
    assert len(shown.splitlines()) <= 1 and not set(shown) & set("\x1b\x9b\u202e")


def test_an_error_that_cannot_describe_itself_is_named():
    class Broken(Exception):
        def __str__(self):
            raise SystemExit

    assert describe(Broken()).startswith("Broken: ") and describe(KeyError()) == "KeyError"


@pytest.mark.parametrize(
    "text",
    ["Request failed with status code {}.", "got {} from the receiver", "upstream replied {}", "ko ({}) x"],
)
def test_a_status_in_a_sentence_is_kept(text):
    assert cause_of(text.format(503)).id != cause_of(text.format(410)).id


@pytest.mark.parametrize("text", ["took {} ms", "row 1,{}", "user_{}", "owes {}.50", "order 7{}"])
def test_a_number_that_only_holds_a_status_is_masked(text):
    assert cause_of(text.format(503)).id == cause_of(text.format(410)).id
