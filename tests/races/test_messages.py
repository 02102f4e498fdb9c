"""Many clients on one message store."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain

import psycopg
import pytest

from seqctl import App
from tests.support.letters import bury, dead_payloads, letters, live_payloads, scope_of
from tests.support.waiting import wait_for


def together(count, action):
    """The results of `action(index)` on this many threads, started at once."""
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait()
        return action(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def separately(store, count, action):
    """Like `together`, each with an app and connections of its own."""

    def run(index):
        with closing(App(**store)) as app:
            return action(app)

    return together(count, run)


@pytest.fixture
def app(store):
    with closing(App(**store)) as app:
        app.stores.prepare()
        yield app


def test_simultaneous_reads_share_out_the_messages(app, store):
    ids = app.send_many("q", range(40))
    reads = separately(store, 3, lambda other: other.driver.read("q", 60_000, 25))
    assert sorted((m.id, m.read_count) for m in chain(*reads)) == sorted((id, 1) for id in ids)


def test_simultaneous_requeues_neither_lose_nor_double(app, store):
    bury(app.driver, "q", range(900))
    before = letters(app.driver)
    scope = scope_of(letter for index, letter in enumerate(before) if index % 3)
    assert sum(separately(store, 3, lambda other: sum(other.driver.dead.retry(scope)))) == 600
    assert sorted(live_payloads(app.driver, "q") + dead_payloads(app.driver)) == list(range(900))
    assert letters(app.driver) == before[::3]


def test_ten_simultaneous_migrations_make_the_tables_once(store):
    assert sorted(separately(store, 10, lambda app: app.stores.prepare())) == [False] * 9 + [True]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_one_client_serves_threads_and_forked_children(app):
    def send(sender):
        for n in range(20):
            app.send("q", [sender, n])

    send(0)
    children = [multiprocessing.get_context("fork").Process(target=send, args=[n]) for n in (1, 2)]
    for child in children:
        child.start()
    together(8, lambda index: send(index + 3))
    for child in children:
        child.join()
    assert sorted(live_payloads(app.driver, "q")) == [[sender, n] for sender in range(11) for n in range(20)]


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_a_worker_finds_a_send_that_commits_behind_its_place_in_the_queue(app, store):
    seen = []
    app.consumer("q")(lambda message: seen.append(message.payload))
    with ThreadPoolExecutor(1) as pool, psycopg.connect(store["db_dsn"]) as slow:
        app.send("q", "sent first", conn=slow)
        app.send("q", "committed first")
        running = pool.submit(app.run)
        try:
            wait_for(lambda: seen)
            slow.commit()
            wait_for(lambda: len(seen) == 2)
        finally:
            app.stop()
        running.result()
    assert seen == ["committed first", "sent first"]
