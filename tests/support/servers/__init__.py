"""Throwaway servers on loopback.

A server is running once its constructor returns. `close()`, or the end of its `with` block, stops it and
deletes its files. So does the death of the process that made it, even by SIGKILL.
"""

from tests.support.servers.postgres import PgBouncer, Postgres
from tests.support.servers.redis import Redis, Sentinel

__all__ = ["PgBouncer", "Postgres", "Redis", "Sentinel"]
