"""Named SQL statements, loaded from files.

A package keeps its SQL in `sql/TOPIC.sql`, written for Postgres. Where SQLite needs a statement of its own,
`sql/TOPIC.sqlite.sql` has one of the same name; an empty one is skipped. A statement starts with `-- name: NAME`,
followed by `report` if it may scan a large table. A report may take minutes before its connection counts as dead, so
a worker must not depend on one. Parameters are `:name`, as in psql. Times are microseconds since the epoch.

These are all the substitutions:

- `:now` is the store's clock, unless a test supplies one.
- `{name}` is the text of another named block, such as a list of columns.
- A line that ends in `-- optional` can be left out: see `Queries.variant`.
- For SQLite, `seqctl.jobs` becomes `seqctl_jobs`, and `= any(:list)` becomes `in (select ... json_each(:list))`.
"""

import re
import sqlite3
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

Dialect = Literal["postgres", "sqlite"]
Rows = list[tuple[Any, ...]]

_PACKAGE_ROOT = Path(__file__).parent.parent
_POSTGRES_NOW = (
    "coalesce(cast(:now as bigint), cast(date_part('epoch', statement_timestamp()) * 1000000 as bigint))"
)
_QUOTED = r"""'[^']*'|"[^"]*"|\$\$.*?\$\$"""
_QUOTED_OR_COMMENT = re.compile(rf"({_QUOTED})|\s*--[^\n]*", re.DOTALL)
_QUOTED_OR_PARAMETER = re.compile(rf"{_QUOTED}|(?<![:\w]):([a-z_][a-z_0-9]*)", re.DOTALL)
_QUOTED_OR_SEMICOLON = re.compile(rf"{_QUOTED}|(;)", re.DOTALL)
_ANY = re.compile(r"= any\(:(\w+)\)")
_BLOCK = re.compile(r"\{([a-z_]+)\}")


def _without_comments(text: str) -> str:
    return _QUOTED_OR_COMMENT.sub(lambda match: match[1] or "", text).strip()


class Query:
    """One statement, ready to run in one dialect."""

    __slots__ = ("arrays", "name", "names", "numbered", "report", "sql", "writes")

    def __init__(self, text: str, dialect: Dialect, *, name: str = "", report: bool = False) -> None:
        self.name = name
        self.report = report
        self.sql = _without_comments(text).removesuffix(";")
        self.names = tuple(dict.fromkeys(filter(None, _QUOTED_OR_PARAMETER.findall(self.sql))))
        self.arrays: frozenset[str] = frozenset()  # the parameters that are Postgres arrays, not JSON
        if dialect == "postgres":
            self.arrays = frozenset(_ANY.findall(self.sql))
            self.sql = self.with_placeholders(
                {n: _POSTGRES_NOW if n == "now" else f":{n}" for n in self.names}
            )
        else:
            self.sql = re.sub(r"\b(seq|seqctl)\.(?=[a-z])", r"\1_", self.sql)
            self.sql = _ANY.sub(r"in (select value from json_each(:\1))", self.sql)
        self.numbered = self.with_placeholders({n: f"${i}" for i, n in enumerate(self.names, 1)})
        words = re.findall(r"\w+", re.sub(_QUOTED, "", self.sql.lower()))
        is_read = words[:1] in (["select"], ["with"], ["pragma"]) and not {"insert", "update", "delete"} & {
            *words
        }
        self.writes = not is_read  # tells SQLite to take the write lock first

    def with_placeholders(self, placeholders: Mapping[str, str]) -> str:
        """The SQL with each parameter written as a client library wants it."""
        return _QUOTED_OR_PARAMETER.sub(
            lambda match: placeholders[match[1]] if match[1] else match[0], self.sql
        )


Statement = tuple[Query, Mapping[str, Any]]


class Queries:
    """The named statements of one package. `queries("name", x=1)` is a statement to run."""

    def __init__(self, package: str, dialect: Dialect) -> None:
        self.dialect = dialect
        self.texts: dict[str, str] = {}
        self._reports: set[str] = set()
        # By name. For the variant without optional lines, the key is `(name,)`.
        self._compiled: dict[str | tuple[str], Query] = {}
        paths = sorted((_PACKAGE_ROOT / package / "sql").glob("*.sql"))
        overrides = [path for path in paths if path.name.endswith(".sqlite.sql")]
        for path in [p for p in paths if p not in overrides] + (overrides if dialect == "sqlite" else []):
            for block in path.read_text().split("-- name: ")[1:]:
                header, _, text = block.partition("\n")
                name, *flags = header.split()
                self.texts[name] = text
                if "report" in flags:
                    self._reports.add(name)

    def __call__(self, name: str, /, **params: Any) -> Statement:
        return self._compiled.get(name) or self._compiled.setdefault(name, self.build(name)), params

    def text(self, name: str) -> str:
        return _without_comments(self.texts[name])

    def build(self, name: str, blocks: Mapping[str, str] = {}, *, optional: bool = True) -> Query:
        """Compile a statement. `blocks` gives the text of any `{name}` that is not in the files."""
        text = self.texts[name] if optional else re.sub(r".*-- optional\n", "", self.texts[name])
        return Query(self._filled(text, blocks), self.dialect, name=name, report=name in self._reports)

    def _filled(self, text: str, blocks: Mapping[str, str]) -> str:
        def block(match: re.Match[str]) -> str:
            return blocks.get(match[1]) or self._filled(self.texts[match[1]], blocks)

        return _BLOCK.sub(block, _without_comments(text))

    def variant(self, name: str, *, optional: bool) -> Query:
        """The statement with or without its optional lines."""
        key = name if optional else (name,)
        return self._compiled.get(key) or self._compiled.setdefault(key, self.build(name, optional=optional))


@cache
def load_queries(package: str, dialect: Dialect) -> Queries:
    return Queries(package, dialect)


def split_script(script: str, dialect: Dialect) -> Iterator[str]:
    """The statements of a migration. A semicolon in a string, a function or a trigger does not end one."""
    script, start = _without_comments(script), 0
    for match in _QUOTED_OR_SEMICOLON.finditer(script):
        statement = script[start : match.end()]
        if match[1] and (dialect == "postgres" or sqlite3.complete_statement(statement)):
            start = match.end()
            yield statement.strip()
