"""On Postgres, commits that notify go one at a time, so only one producer at a time notifies."""

import threading
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
import pytest

from seqctl import App
from tests.support.servers import Postgres
from tests.support.waiting import wait_for


@pytest.fixture(params=["jobs", "messages"])
def kind(request):
    return request.param


def put(app, kind, payload, conn=None):
    return (app.enqueue if kind == "jobs" else app.send)("q", payload, conn=conn)


def notified(listener):
    """How many notifications have been committed since the last call."""
    listener.execute("notify done")
    return [notice.channel for notice in listener.notifies(timeout=0)].index("done")


def listen(dsn, kind):
    listener = psycopg.connect(dsn, autocommit=True)
    listener.execute(f"listen seqctl_{kind}; listen done")
    return listener


def test_of_many_open_transactions_one_notifies_and_holds_up_no_other_enqueue(postgres_dsn, kind):
    with ExitStack() as stack:
        app = stack.enter_context(closing(App(postgres_dsn)))
        app.stores.prepare()
        listener = stack.enter_context(listen(postgres_dsn, kind))
        first, *others = (stack.enter_context(psycopg.connect(postgres_dsn)) for _ in range(4))
        put(app, kind, "first", first)
        for number, other in enumerate(others):
            put(app, kind, number, other)
            other.commit()
        assert notified(listener) == 0
        put(app, kind, "without conn")
        assert notified(listener) == 1
        first.commit()
        assert notified(listener) == 1
        put(app, kind, "next", others[0])
        others[0].commit()
        assert notified(listener) == 1


def test_work_behind_another_callers_open_transaction_is_still_picked_up(postgres_dsn, kind):
    app, ran = App(postgres_dsn), []
    (app.job if kind == "jobs" else app.consumer)("q")(lambda work: ran.append(work.payload))
    app.stores.prepare()
    thread = threading.Thread(target=app.run)
    thread.start()
    try:
        with psycopg.connect(postgres_dsn) as long, psycopg.connect(postgres_dsn) as short:
            put(app, kind, "long", long)
            put(app, kind, "short", short)
            short.commit()
            wait_for(lambda: ran == ["short"])
        wait_for(lambda: ran == ["short", "long"])
    finally:
        app.stop()
        thread.join()
        app.close()


def test_without_notify_an_enqueue_takes_part_in_two_phase_commit():
    Path("seqctl.toml").write_text("notify = false")
    with Postgres(settings={"max_prepared_transactions": 1, "fsync": "off"}) as server:
        app, ran = App(server.dsn), []
        app.job("q")(ran.append)
        app.consumer("q")(ran.append)
        app.stores.prepare()
        with psycopg.connect(server.dsn) as conn:
            conn.tpc_begin("both")
            for kind in ("jobs", "messages"):
                put(app, kind, 1, conn)
            app.enqueue_many("q", [2, 3], conn=conn)
            conn.tpc_prepare()
            conn.tpc_commit()
        app.run(drain=True)
        app.close()
    assert len(ran) == 4
