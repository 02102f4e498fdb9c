"""Switch off one of the worker's hand-made parts, or put a library's in its place."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

from psycopg import RawCursor

from seqctl.db.pipeline import Pipeline
from seqctl.worker import poller
from seqctl.worker.completions import Completions
from seqctl.worker.executors import thread


def lingering():
    Completions.linger = lambda self, count, seconds: None


def split_claims():
    poller.Poller._wanted = lambda self: {queue: free for queue, free in self.held.free.items() if free}


def pipeline():
    """psycopg's own pipeline, with prepared statements, binary results and cursors that are reused."""
    cursors = {}

    def round_trip(self, statements, timeout_s):
        conn = self._connection
        if conn.pgconn.pipeline_status:
            conn.pgconn.exit_pipeline_mode()
            conn.prepared_max = None
        used = []
        with conn.pipeline():
            for place, (query, values) in enumerate(statements):
                if (key := (conn, place, query)) not in cursors:
                    cursors[key] = RawCursor(conn)
                texts = [None if value is None else value.decode() for value in values]
                used.append(cursors[key].execute(query.numbered, texts, prepare=True, binary=True))
        return [cursor.fetchall() if cursor.pgresult.nfields else [] for cursor in used]

    Pipeline._round_trip = round_trip


def thread_pool():
    class StandardPool:
        def __init__(self, run):
            self._run, self._pool = run, ThreadPoolExecutor(2000, "seqctl-handler")

        def submit(self, items):
            for item in items:
                self._pool.submit(Context().run, self._run, item)

        def close(self):
            self._pool.shutdown(wait=False)

    thread.ThreadPool = StandardPool
