"""DSNs as people have them, checked without ever quoting one back."""

import os
import re
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote

from seqctl.errors import InvalidInputError, suggestion
from seqctl.policy.text import keep_secret, printable

_SCHEME = re.compile(r"(?:jdbc:)?([a-z][a-z0-9]*)(?:\+([a-z0-9_]+))?://", re.IGNORECASE)
_KINDS = {
    **dict.fromkeys(("postgres", "postgresql", "postgis", "pgsql"), "postgres"),
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys", "unix"), "redis"),
    **dict.fromkeys(("sqlite", "sqlite3"), "sqlite"),
}
_ENCODE_IT = "Percent-encode any / @ ? # % or space in the password."
# Options that ORMs and hosting services add for their own clients.
_FOREIGN = {"pgbouncer", "connection_limit", "pool_timeout", "supa", "family"}
_SCHEMA_OPTIONS = {"schema", "currentschema", "search_path"}
# Asking for one of these separates nothing. Prisma, for one, writes ?schema=public by default.
_SHARED_SCHEMAS = {"", "public", "$user", "pg_catalog", "seq", "seqctl"}
_LOOPBACK = re.compile(r"^(127\.0\.0\.1|\[?::1\]?)(?=$|[:/])")


def clean(dsn: str) -> str:
    """Without the blanks and quotes that come along from an env file."""
    dsn = dsn.strip()
    return dsn[1:-1] if len(dsn) > 1 and dsn[0] == dsn[-1] and dsn[0] in "'\"" else dsn


def kind_of(dsn: str) -> str | None:
    """`postgres`, `redis` or `sqlite`."""
    if match := _SCHEME.match(clean(dsn)):
        return _KINDS.get(match[1].lower())
    return "postgres" if re.match(r"\w+\s*=", clean(dsn)) else None


def _refuse_schema(search_path: str) -> None:
    """Our tables are always in the same schemas, so DSNs that differ only in a schema would share all their work."""
    first = search_path.partition(",")[0].strip("\\'\" ")
    if first.lower() not in _SHARED_SCHEMAS:
        named = f"schema {first}" if first.isidentifier() else "a schema"
        raise InvalidInputError(
            f"The DSN asks for {named}, but seqctl always uses schemas seq and seqctl.\n"
            "Apps in one database share their queues. To keep them apart, give each its own\n"
            "database; to share, take the schema or search_path out of the DSN."
        )


def _without_schema(params: dict[str, str]) -> dict[str, str]:
    for name, value in params.items():
        if name.lower() in _SCHEMA_OPTIONS:
            _refuse_schema(value)
    return {name: value for name, value in params.items() if name.lower() not in _SCHEMA_OPTIONS}


def sqlite_path(dsn: str) -> Path:
    _without_schema(dict(parse_qsl(clean(dsn).partition("?")[2])))
    path = re.sub(r"\?\w+=[^/]*$", "", _SCHEME.sub("", clean(dsn), count=1))  # options are for other clients
    if not path.startswith("/") or path in ("/", "/:memory:"):
        raise InvalidInputError(
            "A SQLite DSN names a file: sqlite:///relative.db or sqlite:////absolute.db. "
            "For no file at all, set SEQ_QUEUE=memory."
        )
    return Path(path[1:]).expanduser().absolute()


def split_url(dsn: str, what: str) -> tuple[str, str, str, dict[str, str]]:
    """A URL's user, password, `host:port/path` and query, with its passwords marked as secret."""
    rest = _SCHEME.sub("", clean(dsn), count=1)
    # An @ in the query (?user=me@corp) is not the one that ends the password.
    start = re.search(r"\?[A-Za-z_]+=", rest)
    rest, query = (rest[: start.start()], rest[start.start() + 1 :]) if start else (rest.rstrip("?"), "")
    credentials, _, place = rest.rpartition("@")
    user, _, password = credentials.partition(":")
    params = {name: value for name, value in parse_qsl(query.replace("+", "%2B")) if name not in _FOREIGN}
    for secret in (password, *(value for name, value in params.items() if "password" in name)):
        keep_secret(secret)
    host = r"(\[[0-9a-fA-F:.%\w]+\]|[\w.%-]*)(:[0-9]{1,5})?"
    # What looked like the query may be the end of a password, and what looked like the host its start.
    doubtful = re.search("@[^&]*[/:]" if "/" in place else "@", query)
    if doubtful or not re.fullmatch(rf"{host}(,{host})*(/[^?#]*)?", place):
        raise InvalidInputError(f"The {what} DSN has no valid host:port/database. {_ENCODE_IT}")
    return unquote(user), unquote(password), place, _without_schema(params)


def postgres_params(dsn: str) -> dict[str, str]:
    """Connection parameters for libpq, with timeouts filled in where the DSN sets none."""
    from psycopg import ProgrammingError, pq
    from psycopg.conninfo import conninfo_to_dict

    given: dict[str, str] = {}
    text = clean(dsn)
    if _SCHEME.match(text):
        user, password, place, given = split_url(dsn, "database")
        given = {name: value for name, value in (("user", user), ("password", password)) if value} | given
        text = f"postgresql://{quote(place, safe='/:,[]%')}"
    try:
        params = {name: str(value) for name, value in conninfo_to_dict(text).items()} | given
    except (ProgrammingError, UnicodeError):
        raise InvalidInputError(
            "The database DSN is malformed. Write postgresql://user:password@host:5432/name, "
            "or key=value pairs with quotes round any value that has a space."
        ) from None
    keep_secret(params.get("password"))
    keep_secret(params.get("sslpassword"))
    for search_path in re.findall(r"search[_-]path=(\S*)", params.get("options", ""), re.IGNORECASE):
        _refuse_schema(search_path)
    if (ssl := params.pop("ssl", None)) is not None:
        params["sslmode"] = {"true": "require", "1": "require", "false": "disable"}.get(ssl.lower(), ssl)
    if params.get("sslmode") == "no-verify":
        params["sslmode"] = "require"
    known = [option.keyword.decode() for option in pq.Conninfo.get_defaults()]
    for name in params.keys() - known:
        raise InvalidInputError(f"The database DSN has an option libpq lacks.{suggestion(name, known)}")
    if not params.keys() & {"host", "hostaddr", "dbname", "service"}:
        raise InvalidInputError("The database DSN names no host and no database. Is a variable in it empty?")
    defaults = {
        "connect_timeout": "3",
        "keepalives_idle": "15",
        "keepalives_interval": "5",
        "keepalives_count": "3",
        "tcp_user_timeout": "30000",
        "fallback_application_name": "seqctl",
    }
    if "," in params.get("host", ""):
        defaults["target_session_attrs"] = "read-write"
    return defaults | params | {"client_encoding": "utf8"}


def postgres_label(params: dict[str, str]) -> str:
    host = params.get("host") or params.get("hostaddr") or params.get("service") or "local"
    port = f":{params['port']}" if params.get("port") else ""
    return printable(f"postgres {host}{port}/{params.get('dbname', '')}")


def store_name(dsn: str) -> str:
    """The store that a DSN reaches, without secrets. Its user, its options and how it is spelt make no difference."""
    kind = kind_of(dsn)
    if kind == "sqlite":
        return printable(f"sqlite {os.path.realpath(sqlite_path(dsn))}")
    if kind == "postgres":
        params = postgres_params(dsn)
        host = params.get("host") or params.get("hostaddr") or ""
        defaults = {"port": os.environ.get("PGPORT", "5432"), "dbname": params.get("user", "")}
        return postgres_label(
            defaults | params | {"host": host if host.startswith("/") else _host_name(host)}
        )
    if kind == "redis":
        _, _, place, params = split_url(dsn, "Redis")
        hosts, _, path = place.rstrip("/").partition("/")
        if hosts:
            hosts = _host_name(hosts) + ("" if re.search(r":\d+$", hosts) else ":6379")
        if not path.rpartition("/")[2].isdecimal():  # it may be a socket, or the name of a Sentinel service
            path = f"{path}/0".lstrip("/")
        if "db" in params:  # which wins over the path
            path = re.sub(r"\d+$", lambda _: params["db"], path)
        return printable(f"redis {hosts}/{path}")
    raise InvalidInputError("A DSN starts with postgresql://, sqlite:/// or redis://.")


def _host_name(host: str) -> str:
    return _LOOPBACK.sub("localhost", host.lower())
