"""Secrets are masked in errors, and ordinary text is left as it is."""

import json
from urllib.parse import quote

import pytest

from seqctl import App, NonRetryableError
from seqctl.policy.text import redact, storable
from seqctl.records import Scope
from seqctl.testing import Harness

# In each line, «this» is what must be masked, and the rest must stay.
SPELLINGS = r"""
SECRET_KEY=«django-insecure-a&b=c)d,e»
+ AWS_SECRET_ACCESS_KEY=«wJalr/K7MDENG+bPx» aws s3 ls
export STRIPE_KEY="«hunter two»"
SECRET_KEY_BASE=«abc» DB_PASS=«abc» PGPASSWORD=«abc» MYSQL_PWD=«abc» HOME=/root
exit 65: password: «hunter»
  client_secret: «hunter22»
login failed with password: «hunter22»
> X-Api-Key: «hunter22»
X-Auth-Token: «hunter»
Ocp-Apim-Subscription-Key: «hunter22»
Authorization: Token «hunter»
Authorization: «hunter22»
proxy-authorization: Basic «aGk6aGk=» was refused
Authorization: Digest «username="me", response="6629fae4"»
curl -H 'Authorization: Bearer «a.b-c»' -u me:«hunter22» https://host/
sent bearer «hunter22» twice
Bearer «SECRETkkkkkk» and Bearer «AbCdEfGhIjKlMnO»
password   = «abc123»
API Key = «abc123456»
X-Auth: «abc123def456»
{"pass":"«abc123456»","auth":"«dXNlcjpwYXNz»"}
{"body": "{\"auth\":\"«dXNlcjpwYXNz»\"}"}
login failed password: «swordfish»
Cookie: «theme=dark; sid=hunter22»
Set-Cookie: «sid=hunter22; Path=/»
{'Cookie': '«a=1; sid=hunter22»', 'Accept': '*/*'}
[(b'authorization', b'Bearer «hunter22»'), ('X-Api-Key', '«hunter22»')]
{"accessToken":"«hun\"ter22»","user":"me"}
{"password": «123456», "user": "me"}
{"body": "{\"password\": \"«hunter22»\", \"user\": \"me\"}"}
Login(user='me', password='«a hunter»')
connect(password=«hunter22»)
{:password=>"«hunter22»"}
<password>«hunter two»</password>
ALTER ROLE me PASSWORD '«hunter22»'
tool --password «hunter» --token=«hunter22» --api-key '«a b»' --host db
Command '['tool', '--password', '«hunter»', '--host', 'db']' returned 1
mysql -u me -p«hunter22» shop
redis-cli -a «hunter22» ping
sshpass -p «hunter22» ssh db
GET /hook?key=«hunter22»&page=2&sig=«a%2Bb»&access_token=«x» failed
url=https://host/?token=«hunter22»
grant_type=password&client_secret=«hunter22»&scope=all
https://«ghp0123456789abcdefgh»@github.com/a/b
https://hooks.slack.com/services/«T01/B02/abc» gave 404
Invalid API Key provided: sk_live_«0123456789abc»
bad jwt «eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln»
-----BEGIN RSA PRIVATE KEY-----«MIIEow»-----END RSA PRIVATE KEY-----
No such command 'postgres://me:«hunter22»@db/shop'.
postgresql+psycopg://me:«hun/ter#2?2»@db:5432/shop
postgres://me:«hun ter»@db/shop is not a queue; ask ann@example.com
postgres://me:«p@ss/w@rd»@db/shop?user=me@corp
postgres://me:«123/abc»@db/shop
postgres://me@azure:«12345»@db/shop
redis://:«hunter22»@cache and redis://:«hunter23»@other
No file at /srv/postgres:/me:«hunter22»@db/shop
me:«hunter22»@db:5432/shop
host=db password=«hunter22» user=me
host=db password = «hunter22» sslpassword='«a \' b»' user=me
'host=db password=«a\ b;c»'
There is no command 'host=db password=«hunter22»'. See --help
Server=db;Pwd=«hunter22»;Database=shop
jdbc:postgresql://db/shop?user=me&password=«hunter22»
""".strip().splitlines()

ORDINARY = r"""
KeyError: 'token'
KeyError: 'password'
SyntaxError: unexpected token: '}'
invalid token: expired
InvalidToken: Signature has expired
ExpiredToken: expired
InvalidPassword: password authentication failed for user "me"
Could not refresh the token: [Errno 111] Connection refused
Could not read secret: permission denied
Authorization: failed for this account
Bearer authentication is required
Missing cookie: session
dedupe_key=order-42 order_key='customer-1' key=7 Idempotency-Key: 42
duplicate key value violates unique constraint: Key (id)=(7) already exists
max_tokens=4096 token_type=bearer token_count: 12 MAX_TOKENS=10
PASSWORD_FILE=/run/secrets/db PWD=/srv/app
missing fields: ['password', 'email']
{"token": null, "password": "", "secret": false}
    token = fetch_token(user)
    if password == other:
--password is required, or --token or --password-file /run/db
token_command must print one token and exit 0; it gave exit 4
postgres://db:5432/shop refused ann@example.com
postgres://db:5432/shop?user=me@corp
https://host:8080/a@b and http://[::1]:80/@me
git@github.com:org/repo.git mailto:ann@example.com image:1.2@sha256:abc
{"pass": 12, "fail": 0} pass=3 auth: required
tests passed: 12, bypass=1, compass: north
File "/app/auth/token.py", line 3, in refresh_token
""".strip().splitlines()


@pytest.mark.parametrize("line", SPELLINGS)
def test_a_credential_is_masked_and_the_text_around_it_is_kept(line):
    parts = line.replace("»", "«").split("«")
    masked = "***".join(parts[::2])
    assert redact("".join(parts)) == masked
    assert redact(masked) == masked


@pytest.mark.parametrize("line", ORDINARY)
def test_ordinary_text_is_kept(line):
    assert redact(line) == line


@pytest.mark.parametrize("name", ["PGPASSWORD", "STRIPE_KEY", "GITHUB_TOKEN", "SECRET_KEY_BASE", "my_apikey"])
def test_the_value_of_a_secret_variable_is_masked_whenever_it_was_set(monkeypatch, name):
    value = f'{name[::-1]} "1/2"'
    assert redact(value) == value
    monkeypatch.setenv(name, value)
    assert redact(f"{value} {quote(value, '')} {json.dumps(value)}") == '*** *** "***"'
    monkeypatch.delenv(name)
    assert redact(value) == "***"


def test_short_values_and_other_variables_are_kept(monkeypatch):
    names = ("PWD", "OLDPWD", "PASSWORD_FILE", "SSH_AUTH_SOCK", "KEYBOARD", "TOKENIZERS_CACHE", "GIT_AUTHOR")
    for name in names:
        monkeypatch.setenv(name, "/an/ordinary/value")
    monkeypatch.setenv("PGPASSWORD", "ninechars")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:ten-chars!@db/shop")
    assert redact("/an/ordinary/value ninechars ten-chars!") == "/an/ordinary/value ninechars ***"


def test_cutting_a_long_error_shows_no_part_of_a_secret():
    for padding in (*range(900, 1100, 7), *range(5900, 6100, 7)):
        filler = ". " * (padding // 2)
        assert "Z" not in storable(f"{filler}token={'Z' * 200} {'. ' * 9000}token={'Z' * 200} {filler}")


@pytest.mark.parametrize(
    "unit",
    [
        "a", "A_", "a ", "-", "@", "://", "://a:", "://a:1", "://a:b@", ":/a: ", "a:", " a:", "=a:", "'a:", "token",
        "token=", "token: a ", "token='", 'token=\\"', "token = a", "<token>", "cookie: a=\"", "--token ", "?key=",
        "bearer ", "eyJ", "eyJaaaaaaaa.", "-----BEGIN PRIVATE KEY-----", " -u a", "https://a", "token=)",
    ],
)  # fmt: skip
def test_hostile_text_takes_linear_time(unit):
    """At this size, anything worse would run into the suite's timeout."""
    text = "@ curl key " + unit * (300_000 // len(unit))
    assert redact(text + "\npassword=hunter2").endswith("***")


def test_the_error_and_traceback_are_masked_and_the_payload_is_not(monkeypatch):
    payload = {"password": "in-the-environment"}
    with Harness(App()) as harness:

        @harness.app.job("login")
        def login(job):
            monkeypatch.setenv("SHOP_TOKEN", job.payload["password"])
            raise NonRetryableError(f"refused {job.payload['password']}")

        login.enqueue(payload)
        harness.drain()
        [[job]] = harness.app.stores.jobs.scan(Scope(state="failed"))
    stored = job.as_json()
    assert stored.pop("payload") == payload
    assert (
        job.error == "refused ***" and "Traceback" in str(stored) and "in-the-environment" not in str(stored)
    )
