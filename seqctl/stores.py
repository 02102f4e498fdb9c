"""From settings to stores: the database, the message backend, and what each holds."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from seqctl.db import dsn, schema
from seqctl.db.database import Clock, Database
from seqctl.db.pauses import Pause, Pauses
from seqctl.db.producer import Producer
from seqctl.errors import InvalidInputError, MissingTablesError, StoreDownError, StoreError
from seqctl.jobs.admin_store import JobAdminStore
from seqctl.jobs.events import Events
from seqctl.jobs.store import JobStore
from seqctl.messages.driver import Driver
from seqctl.messages.sql.driver import SqlDriver
from seqctl.settings import Settings

if TYPE_CHECKING:
    from seqctl.db.sqlite import Sqlite

NO_STORE = """No store is set. Choose one:
  try seqctl:           seqctl demo && cd seqctl-demo
  start a project:      seqctl init
  use your database:    export SEQ_DB_DSN=postgresql://user@host/name"""
_UNUSED_REDIS = "A Redis DSN is set, but is used only with SEQ_QUEUE=redis or --backend redis."
AWAITED = "open-sequence has not made its tables yet, and seqctl leaves schema seq to it. Run: oseq migrate"
_GRANT = "Have it granted USAGE on that schema, and SELECT on its tables."


def open_database(text: str, clock: Clock | None = None, *, notify: bool = True) -> Database:
    kind = dsn.kind_of(text)
    if kind == "postgres":
        from seqctl.db.postgres import Postgres

        return Postgres(text, clock, notify=notify)
    if kind == "sqlite":
        from seqctl.db.sqlite import Sqlite

        return Sqlite(dsn.sqlite_path(text), clock)
    advice = " For Redis, set SEQ_QUEUE=redis and SEQ_REDIS_DSN." if kind == "redis" else ""
    raise InvalidInputError(f"The database DSN must start with postgresql:// or sqlite:///.{advice}")


def _memory(clock: Clock | None) -> "Sqlite":
    from seqctl.db.sqlite import Sqlite

    db = Sqlite(None, clock)
    schema.migrate(db, messages=True)
    return db


class Stores:
    """Nothing connects until it is used, and nothing but `prepare` creates a table."""

    def __init__(self, settings: Settings, events: Events | None = None, clock: Clock | None = None) -> None:
        self.events = events or Events()
        self.db = open_database(settings.db_dsn, clock, notify=settings.notify) if settings.db_dsn else None
        backend = settings.backend or (self.db and self.db.dialect)
        self.caveats = [_UNUSED_REDIS] if settings.redis_dsn and not settings.backend else []
        if not backend:
            raise InvalidInputError("\n".join([NO_STORE, *self.caveats]))
        self.backend: str = backend
        self.driver: Driver
        if backend == "memory":
            memory = _memory(clock)
            self.db = self.db or memory
            self.driver = SqlDriver(memory, Producer(memory, "messages", joinable=False), rows_db=self.db)
        elif backend == "redis":
            if not settings.redis_dsn:
                raise InvalidInputError(
                    "SEQ_QUEUE=redis needs SEQ_REDIS_DSN, such as redis://localhost:6379."
                )
            from seqctl.messages.redis.driver import RedisDriver

            self.driver = RedisDriver(settings.redis_dsn, clock, rows_db=self.db)
        elif self.db and self.db.dialect == backend:
            self.driver = SqlDriver(self.db, Producer(self.db, "messages", notify=settings.notify))
        else:
            raise InvalidInputError(f"SEQ_QUEUE={backend} needs SEQ_DB_DSN to name a {backend} database.")
        self.label = " and ".join(dict.fromkeys(store.label for store in (self.db, self.driver) if store))
        self._jobs = JobStore(self.db, self.events) if self.db else None
        self._layout: schema.Layout | None = None
        self._producer = (
            Producer(self.db, "jobs", joinable=bool(settings.db_dsn), notify=settings.notify)
            if self.db
            else None
        )
        # Private messages can be seen only by this process, and end with it.
        self.messages_are_private = backend == "memory"
        self._needs_refill = self.messages_are_private
        # open-sequence's first migration fails if it finds one of its tables already there.
        self._leaves_seq = bool(self.db and self.db.dialect == "postgres") and (
            settings.open_sequence or settings.sequence_sweeps
        )
        self._needs_seq = False

    @classmethod
    def for_messages_at(cls, text: str, settings: Settings) -> "Stores":
        """The stores whose messages are at this DSN, of whichever kind it is."""
        if dsn.kind_of(text) == "redis":
            return cls(replace(settings, db_dsn=None, backend="redis", redis_dsn=text))
        return cls(replace(settings, db_dsn=text, backend=None))

    @property
    def messages_in_db(self) -> bool:
        return self.backend in ("postgres", "sqlite")

    @property
    def makes_message_tables(self) -> bool:
        return self.messages_in_db and not self._leaves_seq

    def awaits_open_sequence(self) -> bool:
        """Whether the settings say that open-sequence owns schema seq, and it has not made its tables yet."""
        return self._leaves_seq and not self._has_message_tables()

    def _has_message_tables(self) -> bool:
        if not self.layout().messages:
            self._layout = None  # another process may have made them since we looked
        return self.layout().messages

    def need_open_sequence_tables(self) -> None:
        """For a worker that reads schema seq. While its tables are awaited, the store counts as down."""
        self._needs_seq = True
        if self.awaits_open_sequence():
            raise StoreDownError(f"{self.label}: {AWAITED}")

    def has_messages(self, *, in_worker: bool = False) -> bool:
        """Whether this process can look at the messages."""
        if self.messages_are_private:
            return in_worker
        return not self.messages_in_db or self._has_message_tables()

    def claim_refill(self) -> bool:
        """True for the first worker on a backend that starts empty. It must run its sweeps at once."""
        needed, self._needs_refill = self._needs_refill, False
        return needed

    def driver_on(self, db: Database | None) -> Driver:
        """The message backend, through these connections if the messages are in the database."""
        return SqlDriver(db) if db and self.messages_in_db else self.driver

    def require_open_sequence(self, setting: str) -> None:
        if not (self.db and self.db.dialect == "postgres"):
            raise InvalidInputError(f"{setting} needs SEQ_DB_DSN to be open-sequence's Postgres database.")

    def now(self) -> int:
        """The time of the database, or of the message backend if there is none."""
        return self.db.now() if self.db else self.driver.dead.now()

    def ping(self) -> None:
        """Raises unless every store answers."""
        self.now()
        if self.db and not self.messages_in_db:
            self.driver.dead.now()
        if self._needs_seq:
            self.need_open_sequence_tables()

    def prepare(self, *, upgrade: bool = False, messages: bool = True) -> bool:
        """Create the tables. Returns whether anything changed.

        Older tables, or a missing folder, are an error unless `upgrade`, which is for `init`.
        Without `messages`, Postgres gets no schema seq, which open-sequence may be about to make.
        """
        changed = False
        if self.db:
            self.db.create(folders=upgrade)
            self._layout = None
            messages = self.makes_message_tables and (messages or self.db.dialect == "sqlite")
            changed = schema.migrate(self.db, messages=messages, upgrade=upgrade)
        if upgrade and not self.messages_in_db:
            self.driver.identity()  # the first call records which messages 0.1.0 stored
        return changed

    def layout(self) -> schema.Layout:
        """Which tables there are. A database with none of ours is an error, not an empty queue."""
        if self.db is None:
            return schema.Layout()
        if self._layout is None or self._layout.version < schema.VERSION:
            self._layout = schema.inspect(self.db, partly=True)
            schema.refuse_outdated(self.db, self._layout)
        if not any(self._layout):
            raise MissingTablesError(
                f"{self.db.label} has no seqctl tables. Check the DSN, or run: seqctl init"
            )
        return self._layout

    def unseen(self, *, in_worker: bool = False) -> list[str]:
        """What this process cannot see, and why."""
        found = []
        if self.messages_are_private and not in_worker:
            found.append("Messages are not shown: with SEQ_QUEUE=memory they are inside the worker.")
        if self.layout().forbidden:
            found.append(
                f"Jobs, workers and pauses are not shown: this role may not read schema seqctl. {_GRANT}"
            )
        return found

    def database(self, purpose: str) -> Database:
        """The database, with an up-to-date schema seqctl."""
        if self.db is None:
            raise InvalidInputError(f"{purpose} need a database. Set SEQ_DB_DSN as well as SEQ_REDIS_DSN.")
        if (layout := self.layout()).forbidden:
            raise StoreError(f"{purpose} are in schema seqctl, which this role may not read. {_GRANT}")
        if not layout.version:
            raise MissingTablesError(f"{self.db.label} has no tables for {purpose.lower()}. Run: seqctl init")
        return self.db

    def job_store(self) -> JobStore:
        self.database("Jobs")
        assert self._jobs is not None
        return self._jobs

    @cached_property
    def job_producer(self) -> Producer:
        if self._producer is None:
            self.database("Jobs")  # raises
        assert self._producer is not None
        return self._producer

    @property
    def jobs(self) -> JobAdminStore:
        return JobAdminStore(self.job_store())

    def _job_pauses(self) -> Pauses | None:
        """Where job queues' pauses are, when that is not the message backend."""
        return Pauses(self.db) if self.db and not self.messages_in_db and self.layout().version else None

    def _pause_keepers(self) -> list[Pauses | Driver]:
        if self.messages_in_db or self.layout().forbidden:
            self.database("Pauses")
        separate = self._job_pauses()
        return [separate, self.driver] if separate else [self.driver]

    def pause(self, queue: str, for_ms: float | None, reason: str | None) -> None:
        for place in self._pause_keepers():
            place.pause(queue, for_ms, reason)

    def resume(self, queue: str) -> bool:
        return sum(place.resume(queue) for place in self._pause_keepers()) > 0

    def pauses(self) -> dict[str, dict[str, Pause]]:
        """By kind, then by queue."""
        of_messages, separate = self.driver.pauses(), self._job_pauses()
        return {"messages": of_messages, "jobs": separate.all() if separate else of_messages}

    def close(self) -> None:
        self.driver.close()
        if self.db:
            self.db.close()
