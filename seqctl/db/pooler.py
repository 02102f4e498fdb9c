"""Keeping one of a pooler's server connections out of the hands of row checks.

Behind PgBouncer, each open transaction has a server connection to itself. If row checks held them all, no worker could
renew a lease, and running work would be given to another worker. A client cannot ask how large the pool is. So a row
check that has its connection goes on only if a second client can still get one. Since every worker does the same, the
last connection is never held for long.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from seqctl.db.database import BusyError
from seqctl.db.polling import READ, new_poll

_ANSWER_S = 0.3  # the last connection is held for this long, before it is given back
_GROW_EVERY_S = 3  # after the pool was found full, how often one more row check may try
_OTHER_SESSIONS = """select 1 from pg_stat_activity
where usename = session_user and datname = current_database() and pid <> pg_backend_pid() limit 1"""


class SpareConnection:
    def __init__(self, params: dict[str, Any]) -> None:
        self._params = params
        self._probe: Any = None  # the second client
        self._probing = threading.Lock()
        self._changed = threading.Condition()
        self._open = 0
        self._fitted, self._full_at = math.inf, 0.0  # how many were open when the pool was last found full

    @contextmanager
    def turn(self, wait_s: float) -> Iterator[None]:
        """Wait here while the pool is known to be full, and not in the pooler's queue ahead of the renewals."""
        give_up_at = monotonic() + wait_s
        with self._changed:
            while self._open >= self._fitted + (monotonic() - self._full_at) // _GROW_EVERY_S:
                if monotonic() > give_up_at:
                    raise BusyError
                self._changed.wait(_ANSWER_S)
            self._open += 1
        try:
            yield
        finally:
            with self._changed:
                self._open -= 1
                self._changed.notify()

    def require(self, conn: Any) -> None:
        """Raise BusyError if the transaction that is open on `conn` has taken the pool's last connection."""
        with self._probing:
            # A pool of one has nothing to spare, and refusing would stop its row checks for good.
            if self._answers() or not conn.execute(_OTHER_SESSIONS).fetchall():
                return
        with self._changed:
            self._fitted, self._full_at = self._open - 1, monotonic()
        raise BusyError

    def _answers(self) -> bool:
        import psycopg

        with suppress(psycopg.Error):
            self._probe = self._probe or psycopg.connect(**self._params, autocommit=True)
            pq, readable = self._probe.pgconn, new_poll()
            pq.send_query(b"select 1")
            pq.flush()
            readable.register(pq.socket, READ)
            give_up_at = monotonic() + _ANSWER_S
            while readable.poll(max(0, give_up_at - monotonic()) * 1000):
                pq.consume_input()
                if not pq.is_busy() and pq.get_result().status == psycopg.pq.ExecStatus.TUPLES_OK:
                    return pq.get_result() is None  # which waits for the end of the reply
        self.close()  # which also takes it out of the pooler's queue
        return False

    def close(self) -> None:
        probe, self._probe = self._probe, None
        if probe:
            probe.close()
