"""Stopping a command, or running another, at each of its writes to a store in turn."""

from contextlib import contextmanager

import pytest

from seqctl.db.database import Database
from seqctl.db.postgres import Postgres
from seqctl.db.sqlite import Sqlite
from seqctl.messages.redis.client import RedisClient


class Killed(BaseException):
    """Stands in for SIGKILL: once it has been raised, no further write reaches a store."""


@contextmanager
def around_writes(around):
    """Enters the context manager `around()` for each write, transaction and Redis script."""
    run, script = Database.run, RedisClient.script

    def watched_run(db, *statements):
        if not any(query.writes for query, _ in statements):
            return run(db, *statements)
        with around():
            return run(db, *statements)

    def watched_script(client, *arguments):
        with around():
            return script(client, *arguments)

    def watched(transaction):
        @contextmanager
        def watched_transaction(db):
            with around(), transaction(db) as inner:
                yield inner

        return watched_transaction

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Database, "run", watched_run)
        patch.setattr(RedisClient, "script", watched_script)
        for kind in Postgres, Sqlite:
            patch.setattr(kind, "transaction", watched(kind.transaction))
        yield


def killed_after(step, command):
    """Run a command, and kill it once it has made `step` writes. Returns False if it ended with fewer."""
    made = 0

    @contextmanager
    def around():
        nonlocal made
        if made >= step:
            raise Killed
        yield
        made += 1
        if made == step:
            raise Killed

    try:
        with around_writes(around):
            command()
    except Killed:
        return True
    return False


def overtaken_before(step, command, other):
    """Run a command, and the whole of `other` just before its write number `step`. False if it made fewer."""
    made = 0

    @contextmanager
    def around():
        nonlocal made
        made += 1
        if made == step:
            other()
        yield

    with around_writes(around):
        command()
    return made >= step
