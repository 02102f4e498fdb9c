"""Postgres, its streaming standby, and PgBouncer."""

import itertools
import signal
from pathlib import Path
from urllib.parse import quote, urlsplit

import psycopg

from tests.support.programs import require
from tests.support.servers.base import HOST, Server
from tests.support.waiting import wait_for


class SqlServer(Server):
    """Anything that speaks the Postgres protocol. `dsn` reaches the database `postgres` as its superuser."""

    password = None
    certificate = None

    @property
    def dsn(self):
        return self.dsn_for("postgres")

    def dsn_for(self, database):
        secret = f":{quote(self.password, safe='')}" if self.password else ""
        tls = f"?sslmode=verify-full&sslrootcert={self.certificate}" if self.certificate else ""
        return f"postgresql://postgres{secret}@{HOST}:{self.port}/{database}{tls}"

    def query(self, sql, params=None):
        """Run one statement on a connection of its own, and return its rows."""
        with psycopg.connect(self.dsn, autocommit=True, connect_timeout=10) as conn:
            cursor = conn.execute(sql, params)
            return cursor.fetchall() if cursor.description else []

    def answers(self):
        try:
            return self.query("select 1")
        except psycopg.OperationalError:
            return False


class Postgres(SqlServer):
    """With `tls`, it refuses plain connections. `settings` go into postgresql.conf."""

    stop_signal = signal.SIGINT  # "fast": does not wait for clients to leave
    discard_signal = signal.SIGQUIT

    def __init__(self, *, password=None, tls=False, settings=None, primary=None, environment=None):
        programs = Path(require("initdb")).resolve().parent
        super().__init__()
        self.password, self.settings = password, dict(settings or {})
        self._database_numbers = itertools.count(1)
        if primary:
            options = ["--pgdata", "data", "--write-recovery-conf", "--checkpoint", "fast", "--no-sync"]
            self._run(programs / "pg_basebackup", *options, "--dbname", primary.dsn)
        else:
            options = [
                "--pgdata",
                "data",
                "--username",
                "postgres",
                "--encoding",
                "UTF8",
                "--locale",
                "C",
                "--no-sync",
            ]
            secret = ["--pwfile", self._write("password", [password])] if password else []
            self._run(programs / "initdb", *options, *secret)

        kind, method = "hostssl" if tls else "host", "scram-sha-256" if password else "trust"
        rules = [f"{kind} {database} all {HOST}/32 {method}" for database in ("all", "replication")]
        self._write("data/pg_hba.conf", rules)
        own = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": ""}
        if tls:
            self.certificate, key = self._make_certificate()
            own |= {"ssl": "on", "ssl_cert_file": self.certificate, "ssl_key_file": key}
        lines = [f"{name} = '{value}'" for name, value in (own | self.settings).items()]
        self._write("data/postgresql.conf", lines)
        self.command = [programs / "postgres", "-D", "data"]
        self._launch_options["env"] |= environment or {}
        self.start()

    def create_database(self):
        """Return the DSN of a new, empty database."""
        name = f"db_{self.port}_{next(self._database_numbers)}"
        self.query(f"create database {name}")
        return self.dsn_for(name)

    def drop_database(self, dsn):
        self.query(f"drop database {_database(dsn)} with (force)")

    def standby(self):
        """Return a read-only copy that streams from this server. The caller closes it."""
        tls = bool(self.certificate)
        standby = Postgres(password=self.password, tls=tls, settings=self.settings, primary=self)
        streaming = "select 1 from pg_stat_wal_receiver where status = 'streaming'"
        wait_for(lambda: standby.query(streaming), what="the standby to stream")
        return standby

    def wait_for_standby(self, standby):
        """Wait until `standby` has replayed all that this server has written so far."""
        [(position,)] = self.query("select pg_current_wal_lsn()")
        replayed = "select 1 where pg_last_wal_replay_lsn() >= %s::pg_lsn"
        wait_for(lambda: standby.query(replayed, [position]), what="the standby to catch up")

    def promote(self):
        if self.query("select pg_promote()") != [(True,)]:
            raise RuntimeError("the standby was not promoted")


class PgBouncer(SqlServer):
    """Transaction pooling for every database of `postgres`, with all else at its default."""

    discard_signal = stop_signal = signal.SIGKILL  # it keeps no state, and newer versions wait on SIGTERM

    def __init__(self, postgres, *, settings=None):
        program = require("pgbouncer")
        super().__init__()
        self.password = postgres.password
        secret = (self.password or "").replace('"', '""')
        own = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "pool_mode": "transaction",
            "auth_type": "scram-sha-256" if self.password else "trust",
            "auth_file": self._write("users.txt", [f'"postgres" "{secret}"']),
        }
        if postgres.certificate:
            own["server_tls_sslmode"] = "require"
        lines = ["[databases]", f"* = host={HOST} port={postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in (own | (settings or {})).items()]
        self.command = [program, self._write("pgbouncer.ini", lines)]
        self.start()

    def route(self, dsn):
        """The DSN that reaches the same database through this pooler."""
        return self.dsn_for(_database(dsn))


def _database(dsn):
    return urlsplit(dsn).path.lstrip("/")
