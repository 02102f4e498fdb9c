"""Named SQL, loaded from files and spelt for one dialect.

A package keeps its SQL in `sql/*.sql`; `postgres.sql` and `sqlite.sql` there add or override queries.
Each starts with `-- name: NAME`, followed by `report` if it may scan a table. Parameters are `:name`, `$name`
is a slot for another query, and `{macro arguments}` covers the small differences listed in `_MACROS`. A query
with no text is skipped.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

from seqctl.db.batches import by_weight

Dialect = Literal["postgres", "sqlite"]

PARAMETER = re.compile(r"(?<![:\w']):([a-z_][a-z_0-9]*)")
_MACRO = re.compile(r"\{(\w+)\s*([^{}]*)\}")
_SLOT = re.compile(r"\$([a-z_]+)")
_PACKAGE_ROOT = Path(__file__).parent.parent


def _rows(template: str, source: str) -> Callable[[str], str]:
    def expand(arguments: str) -> str:
        parameter, columns = arguments.split(maxsplit=1)
        fields = (template.format(index, *column.split()) for index, column in enumerate(columns.split(",")))
        return f"(select {', '.join(fields)} from {source.format(parameter)})"

    return expand


def _words(template: str) -> Callable[[str], str]:
    return lambda arguments: template.format(*arguments.split())


_KEYS = "id = any(array(select cast(jsonb_object_keys(cast({0} as jsonb)) as bigint)))"
_UNPAUSED = (
    "not exists (select 1 from seqctl.pauses p where p.queue = {} and (p.until is null or p.until > {{now}}))"
)

# name: (Postgres, SQLite). Times are microseconds since the epoch.
_MACROS: dict[str, tuple[Callable[[str], str], Callable[[str], str]]] = {
    # The store's clock, unless a test supplies :now.
    "now": (
        "coalesce(cast(:now as bigint),"
        " cast(date_part('epoch', statement_timestamp()) * 1000000 as bigint))".format,
        ":now".format,
    ),
    # From and to the timestamps of schema seq.
    "us": (
        "cast(date_part('epoch', least(greatest({}, 'epoch'), '9999-12-30')) * 1000000 as bigint)".format,
        "{}".format,
    ),
    "at": ("(timestamptz 'epoch' + cast({} as bigint) * interval '1 microsecond')".format, "({})".format),
    "bytes": ("convert_to(cast({} as text), 'UTF8')".format, "cast({} as blob)".format),
    "jsonb": ("cast({} as jsonb)".format, "{}".format),
    # x {in :list type}, x {among select ...}. An array keeps Postgres from planning a join on bad statistics.
    "in": (
        _words("= any(array(select cast(json_array_elements_text(cast({0} as json)) as {1})))"),
        _words("in (select value from json_each({0}))"),
    ),
    "among": ("= any(array({}))".format, "in ({})".format),
    # A table made of a list of lists: {rows :list name type, name type}
    "rows": (
        _rows("cast(value ->> {0} as {2}) as {1}", "jsonb_array_elements(cast({} as jsonb))"),
        _rows("json_extract(value, '$[{0}]') as {1}", "json_each({})"),
    ),
    # A table of (line, n) made of Lines.
    "lines": (
        "(select * from unnest(string_to_array(cast({} as text), chr(30))) with ordinality l (line, n))".format,
        "(select value as line, key + 1 as n from json_each({}))".format,
    ),
    "line": ("(select cast({} as text) as line, 1 as n)".format, "(select {} as line, 1 as n)".format),
    # The rows named in :held, an object of id -> token, whose token is still this expression.
    "fenced": (
        f"{_KEYS.format(':held')} and {{}} = cast(cast(:held as jsonb) ->> cast(id as text) as bigint)".format,
        "(id, {}) in (select cast(key as integer), value from json_each(:held))".format,
    ),
    # UPDATE t SET x = {field 0 type} {batch}: per-row values from :batch, an object of id -> list.
    "batch": (
        f"where {_KEYS.format(':batch')}".format,
        "from (select cast(key as integer) as b_id, value as b_value from json_each(:batch))"
        " where id = b_id".format,
    ),
    "field": (
        _words("cast(cast(:batch as jsonb) -> cast(id as text) ->> {0} as {1})"),
        _words("json_extract(b_value, '$[{0}]')"),
    ),
    "unpaused": (_UNPAUSED.format, _UNPAUSED.format),
    "notify": ("(select pg_notify({}) is null)".format, "0".format),
    "for_update": ("for update {}".format, "".format),
    "rowid": ("ctid".format, "rowid".format),
    "using": ("".format, "indexed by {}".format),
    # Names are compared as bytes: far faster than by locale, and no upgrade of libc can reorder their indexes.
    "name": ('text collate "C"'.format, "text".format),
    "serial": (
        "bigint generated always as identity primary key".format,
        "integer primary key autoincrement".format,
    ),
}


class Lines(list[bytes]):
    """A batch of JSON texts as one parameter, for `{lines}`."""


class Query:
    """One statement, ready for one dialect."""

    __slots__ = ("_for_one", "names", "numbered", "report", "sql", "writes")

    def __init__(self, text: str, dialect: Dialect, *, report: bool = False) -> None:
        sql = re.sub(r"\s*--.*", "", text).strip().removesuffix(";")
        side = dialect == "sqlite"
        self._for_one = Query(sql.replace("{lines ", "{line "), dialect) if "{lines " in sql else self
        while _MACRO.search(sql):
            sql = _MACRO.sub(lambda match: _MACROS[match[1]][side](match[2].strip()), sql)
        self.sql = re.sub(r"\b(seq|seqctl)\.(?=[a-z])", r"\1_", sql) if side else sql  # it has no schemas
        self.names = tuple(dict.fromkeys(PARAMETER.findall(self.sql)))
        self.numbered = PARAMETER.sub(lambda match: f"${self.names.index(match[1]) + 1}", self.sql)
        self.report = report
        self.writes = not self.sql.startswith(("select", "with", "pragma"))  # only SQLite asks

    def with_payloads(self, raws: Sequence[bytes], params: Mapping[str, Any]) -> list["Statement"]:
        """Statements that feed `raws` to `{lines :payloads}` in batches. A single one needs no splitting."""
        if len(raws) == 1:
            return [(self._for_one, {**params, "payloads": raws[0].decode()})]
        return [(self, {**params, "payloads": Lines(batch)}) for batch in by_weight(raws, len, 10_000)]


Statement = tuple[Query, Mapping[str, Any]]
Rows = list[tuple[Any, ...]]


class Queries:
    """The named queries of one package. `queries("name", x=1)` is a statement to run."""

    def __init__(self, package: str, dialect: Dialect) -> None:
        self.dialect = dialect
        self._texts: dict[str, str] = {}
        self._reports: set[str] = set()
        self._compiled: dict[Any, Query] = {}
        folder = _PACKAGE_ROOT / package / "sql"
        shared = sorted(path for path in folder.glob("*.sql") if path.stem not in get_args(Dialect))
        for path in (*shared, *folder.glob(f"{dialect}.sql")):
            for block in path.read_text().split("-- name: ")[1:]:
                header, _, text = block.partition("\n")
                self._texts[header.split()[0]] = text
                if header.endswith(" report"):
                    self._reports.add(header.split()[0])

    def __call__(self, name: str, /, **params: Any) -> Statement:
        return self._compiled.get(name) or self.compose(name, name), params

    def text(self, name: str, /, **slots: object) -> str:
        """A query's text with its slots filled. Other slots take the query of their own name."""
        text = re.sub(r"\s*--.*", "", self._texts[name]).strip()
        return _SLOT.sub(lambda m: str(slots[m[1]]) if m[1] in slots else self.text(m[1], **slots), text)

    def compose(self, key: Any, name: str, slots: Callable[[], Mapping[str, object]] = dict) -> Query:
        """The query `name` with slots filled, built once for each `key`."""
        if key not in self._compiled:
            if len(self._compiled) > 1000:
                self._compiled.clear()
            self._compiled[key] = Query(
                self.text(name, **slots()), self.dialect, report=name in self._reports
            )
        return self._compiled[key]


@cache
def load_queries(package: str, dialect: Dialect) -> Queries:
    return Queries(package, dialect)
