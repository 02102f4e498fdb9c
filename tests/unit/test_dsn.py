"""DSNs as people have them. Nothing here connects."""

import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqctl import InvalidInputError
from seqctl.db.dsn import postgres_params, sqlite_path
from seqctl.messages.redis.client import RedisClient
from seqctl.policy import text
from seqctl.settings import Settings
from seqctl.stores import Stores, open_database

PLACE = "127.0.0.1:5432/app"
PLAIN = {"user": "me", "password": "Zq7x", "host": "127.0.0.1", "port": "5432", "dbname": "app"}


@pytest.fixture(autouse=True)
def forget_secrets(monkeypatch):
    monkeypatch.setattr(text, "_secrets", ())


@pytest.mark.parametrize(
    ("dsn", "extra"),
    [
        (f"postgres://me:Zq7x@{PLACE}", {}),
        (f"postgresql+psycopg://me:Zq7x@{PLACE}", {}),
        (f" postgresql://me:Zq7x@{PLACE}\n", {}),
        (f'"postgresql://me:Zq7x@{PLACE}"', {}),
        (f"jdbc:postgresql://{PLACE}?user=me&password=Zq7x", {}),
        (f"postgres://me:Zq7x@{PLACE}?pgbouncer=true&schema=public&connection_limit=1", {}),
        (f"postgres://me:Zq7x@{PLACE}?sslmode=no-verify", {"sslmode": "require"}),
        (f"postgres://me:Zq7x@{PLACE}?ssl=true", {"sslmode": "require"}),
        (f"postgres://me:Zq7x@{PLACE}?connect_timeout=20", {"connect_timeout": "20"}),
        (f"postgres://:Zq7x@{PLACE}?user=me@corp", {"user": "me@corp"}),
        ("postgres://me:Zq7x@[::1]:5432/app", {"host": "::1"}),
        ("postgres://me:Zq7x@/app?host=/run/pg&port=5432", {"host": "/run/pg"}),
        ("user=me password=Zq7x host=127.0.0.1 port=5432 dbname=app", {}),
    ],
)
def test_postgres_dsns(dsn, extra):
    expected = PLAIN | {"connect_timeout": "3", "client_encoding": "utf8"} | extra
    assert expected.items() <= postgres_params(dsn).items()
    assert "Zq7x" not in open_database(dsn).label


@pytest.mark.parametrize("mark", ["%zz", " ", "[", "@", "/", "#", "?", ":", "+", "é", "%40"])
def test_raw_punctuation_in_a_password(mark):
    password = f"Zq7x{mark}Kw9y".replace("%40", "@")
    params = postgres_params(f"postgres://me:Zq7x{mark}Kw9y@{PLACE}")
    assert (PLAIN | {"password": password}).items() <= params.items()
    client = RedisClient(f"redis://:Zq7x{mark}Kw9y@127.0.0.1:6379/2")
    given = client.redis.connection_pool.connection_kwargs
    assert (given["password"], given["db"], client.label) == (password, 2, "redis 127.0.0.1:6379/2")


@pytest.mark.parametrize(
    "dsn",
    [
        f"postgres://me:Zq7x@{PLACE}?schema=staging",
        f"jdbc:postgresql://{PLACE}?password=Zq7x&currentSchema=staging,public",
        f"postgres://me:Zq7x@{PLACE}?search_path=staging",
        f"postgres://me:Zq7x@{PLACE}?options=-c%20search_path%3Dstaging",
        f"postgres://me:Zq7x@{PLACE}?options=--search-path=%22staging%22",
        "dbname=app password=Zq7x options='-c jit=off -csearch_path=staging'",
        "sqlite:///jobs.db?schema=staging",
    ],
)
def test_a_schema_that_would_be_ignored_is_refused(dsn):
    with pytest.raises(InvalidInputError, match=r"schema staging, but .* seq and seqctl") as error:
        open_database(dsn)
    assert "Zq7x" not in str(error.value)


@pytest.mark.parametrize(
    "query", ["schema=public", "currentSchema=seqctl", "options=-csearch_path=public,extensions", "schema="]
)
def test_a_schema_that_separates_nothing_is_accepted(query):
    assert open_database(f"postgres://{PLACE}?{query}").label == f"postgres {PLACE}"


def shown(open_it, dsn):
    """The label or the error, with whatever errors it would print beside it."""
    try:
        return open_it(dsn).label
    except InvalidInputError as error:
        return "".join(traceback.format_exception(error, limit=0))


@pytest.mark.parametrize(
    ("open_it", "dsn", "advice"),
    [
        (open_database, "", "must start with"),
        (open_database, "postgres://", "no host and no database"),
        (open_database, "mysql://me:Zq7x@127.0.0.1/app", "must start with"),
        (open_database, "redis://:Zq7x@127.0.0.1", "SEQ_REDIS_DSN"),
        (open_database, "postgres://me:Zq7x", "host:port"),
        (open_database, "postgres://me:Zq7x@[::1/app", "host:port"),
        (open_database, f"postgres://me:Zq7x?a=Kw9y@{PLACE}", "Percent-encode"),
        (open_database, f"postgres://me:Zq7x@{PLACE}?sslmod=require", "Did you mean 'sslmode'"),
        (open_database, "host=127.0.0.1 password=Zq7x Kw9y", "malformed"),
        (open_database, "sqlite://", "names a file"),
        (open_database, "sqlite:///:memory:", "SEQ_QUEUE=memory"),
        (RedisClient, "127.0.0.1:6379", "must start with"),
        (RedisClient, "redis://", "Write the Redis DSN"),
        (RedisClient, "redis://:Zq7x@127.0.0.1/abc", "the database is a number"),
        (RedisClient, "redis://:Zq7x@127.0.0.1:99999", "bad port"),
        (RedisClient, "redis://:Zq7x@127.0.0.1?colour=red", "option"),
        (RedisClient, "redis://:Zq7x@127.0.0.1:1,127.0.0.1:2", "redis+sentinel://"),
        (RedisClient, "redis+sentinel://:Zq7x@127.0.0.1", "name of the service"),
    ],
)
def test_a_bad_dsn_gets_advice_and_is_not_quoted(open_it, dsn, advice):
    message = shown(open_it, dsn)
    assert "InvalidInputError" in message and advice in message
    assert "Zq7x" not in message and "Kw9y" not in message


@given(st.lists(st.sampled_from([*"@/?#:=&%[], '\\\n", "Zq7x", "4821", "?host=", "?db="]), max_size=7))
@pytest.mark.parametrize(("open_it", "scheme"), [(open_database, "postgres"), (RedisClient, "redis")])
def test_no_password_shows_however_it_is_spelt(open_it, scheme, pieces):
    for password in ("".join(pieces), f"4821{''.join(pieces)}Zq7x"):
        message = shown(open_it, f"{scheme}://me:{password}@127.0.0.1:1/0")
        assert "Zq7x" not in message and "4821" not in message


@pytest.mark.parametrize(
    "password", ["4821/?host=Zq7x", "4821/Zq7x?user=a", "a@Zq7x/?user=b", "a@Zq7x/0?client_name=b"]
)
def test_a_password_that_looks_like_the_rest_of_a_url_is_refused(password):
    for open_it, scheme in ((open_database, "postgres"), (RedisClient, "redis")):
        assert "Percent-encode" in shown(open_it, f"{scheme}://me:{password}@127.0.0.1:1/0")


def test_sqlite_paths(tmp_path):
    for dsn in ("sqlite:///a.db", f"sqlite:///{tmp_path}/a.db", "sqlite+aiosqlite:///a.db?timeout=20\n"):
        assert sqlite_path(dsn) == tmp_path / "a.db"


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, "seqctl demo"),
        ({"redis_dsn": "redis://127.0.0.1"}, "only with SEQ_QUEUE=redis"),
        ({"backend": "redis"}, "needs SEQ_REDIS_DSN"),
        ({"backend": "postgres", "db_dsn": "sqlite:///a.db"}, "name a postgres database"),
    ],
)
def test_settings_that_name_no_store(settings, advice):
    with pytest.raises(InvalidInputError, match=advice):
        Stores(Settings(**settings))
