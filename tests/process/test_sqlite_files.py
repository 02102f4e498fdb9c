"""Whatever a handler or an operator does to SQLite's files, no acknowledged work is lost in silence."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from seqctl import App, InvalidInputError, StoreError
from tests.support.waiting import wait_for
from tests.support.workers import ROOT, WorkerProcess

FILE = Path("store/store.db")
ENV = {"SEQ_DB_DSN": f"sqlite:///{FILE}"}
JOBS = 150


def query(sql, file=FILE):
    with closing(sqlite3.connect(file, timeout=30)) as conn, conn:
        return conn.execute(sql).fetchall()


def stored(file=FILE):
    assert query("pragma integrity_check", file) == [("ok",)]
    return query("select count(*) from seqctl_jobs", file)[0][0]


def lines(name):
    return Path(name).read_text().split() if Path(name).exists() else []


def python(*arguments, **options):
    environment = os.environ | ENV | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, text=True, **options)


def producer(how, count):
    return python("-m", "tests.process.file_tasks", how, count)


@pytest.fixture
def app():
    with closing(App(ENV["SEQ_DB_DSN"])) as app:
        app.stores.prepare(upgrade=True)
        app.close()
        query("create table notes (text)")
        query("create table things (id integer primary key, state)")
        shutil.copy(FILE, "empty.db")
        yield app


@pytest.fixture
def start(app, tmp_path):
    workers = []

    def start(*flags, tasks="tests.process.file_tasks"):
        log = tmp_path / f"worker{len(workers)}.log"
        workers.append(WorkerProcess(["--app", f"{tasks}:app", "--json", *flags], log, ENV))
        return workers[-1].ready()

    yield start
    for worker in workers:
        worker.discard()
        print(worker.output[-2000:])


def test_jobs_enqueued_after_a_handler_copied_the_file_all_run(app, start):
    app.enqueue("meddle", {"how": "copy_file", "once": True})
    app.close()
    worker = start()
    wait_for(lambda: lines("meddled"))
    for number in range(5):
        app.enqueue("plain", {"name": str(number)})
        app.close()  # the last connection to close deletes the log
    wait_for(lambda: len(lines("ran")) == 5, 10)
    assert worker.stop() == 0
    assert stored() == 0


@pytest.mark.parametrize("how", ["copy_folder", "reopen_files", "connect", "fork"])
def test_a_handler_can_copy_the_files_while_others_write(app, start, how):
    workers = []
    for count in (1, 2):
        workers.append(start("--concurrency", 1))
        app.enqueue("meddle", {"how": how})
        wait_for(lambda count=count: len(set(lines("meddled"))) == count)
    producers = [producer(kind, JOBS) for kind in ("own", "conn", "copying")]
    for number in range(30):
        query(f"insert into things values ({number}, 'new')")
        app.send_many("rows", [{"id": number}] * 2)
    assert [process.wait(100) for process in producers] == [0, 0, 0]
    Path("stop").touch()
    wait_for(lambda: not query("select 1 from seqctl_jobs"))
    wait_for(lambda: not query("select 1 from things where state = 'new'"))
    assert [worker.stop() for worker in workers] == [0, 0]
    assert sorted(lines("ran")) == sorted(lines("acknowledged") + [f"row{number}" for number in range(30)])
    assert stored() == 0


ACCIDENTS = {
    "rm store/store.db": "was deleted",
    "rm -r store": "was deleted",
    "mv store/store.db moved.db": "was moved",
    "mv store moved": "was moved",
    "mv empty.db store/store.db": "was replaced",
    "cp empty.db store/store.db": "was overwritten",
    ": > store/store.db": "was overwritten or truncated",
    ": > store/store.db-wal": "was overwritten or truncated",
    "rm store/store.db-wal": "-wal or -shm file deleted",
    "rm store/store.db-shm": "-wal or -shm file deleted",
    "rm store/store.db-*": "-wal or -shm file deleted",
}


def shell(command):
    subprocess.run(command, shell=True, check=True)


@pytest.mark.parametrize("command", ACCIDENTS)
def test_an_enqueue_into_changed_files_raises(app, command):
    app.enqueue_many("plain", range(10))
    shell(command)
    with pytest.raises(StoreError, match=ACCIDENTS[command]):
        app.enqueue("plain", 10)


@pytest.mark.parametrize(
    "command", ["rm store/store.db", "mv empty.db store/store.db", "cp empty.db store/store.db"]
)
def test_a_worker_says_what_happened_to_its_files_and_stops(app, start, command):
    app.enqueue("plain", {"name": "first"})
    app.close()
    worker = start()
    worker.await_logged("completed")
    shell(command)
    assert worker.wait(20) == 3
    assert ACCIDENTS[command] in worker.output
    assert "Traceback" not in worker.output


@pytest.mark.parametrize("command", ["rm store/store.db-wal", "rm store/store.db-shm", "rm store/store.db-*"])
def test_work_in_a_deleted_log_is_saved(app, command):
    app.enqueue_many("plain", range(10))
    shell(command)
    newcomer = python("-m", "seqctl", "jobs", "add", "plain", "{}", stderr=subprocess.PIPE)
    assert "still has the old one open" in " ".join(newcomer.communicate()[1].split())
    with pytest.raises(StoreError):
        app.enqueue("plain", 10)
    app.enqueue("plain", 10)
    app.close()
    assert stored() == 11


def test_another_programs_commit_after_the_shm_was_deleted_is_kept(app):
    app.enqueue_many("plain", range(10))
    shell("rm store/store.db-shm")
    insert = f"import sqlite3; sqlite3.connect('{FILE}').executescript('insert into notes values (1)')"
    assert python("-c", insert).wait() == 0
    app.close()
    assert (stored(), query("select * from notes")) == (10, [(1,)])


@pytest.mark.parametrize("command", ACCIDENTS)
def test_an_enqueue_through_a_callers_connection_to_changed_files_raises(app, command):
    with closing(sqlite3.connect(FILE)) as conn:
        with conn:
            app.enqueue("plain", 0, conn=conn)
        with conn:
            app.enqueue("plain", 1, conn=conn)
        shell(command)
        for _ in range(2):
            with pytest.raises(StoreError, match=ACCIDENTS[command]), conn:
                app.enqueue("plain", 2, conn=conn)


def test_a_caller_that_copies_the_file_between_transactions_loses_nothing(app):
    with closing(sqlite3.connect(FILE)) as conn:
        for number in range(3):
            with conn:
                app.enqueue("plain", number, conn=conn)
            shutil.copy(FILE, "copy.db")
            assert producer("own", 1).wait() == 0
    app.close()
    assert stored() == 6


def test_a_renamed_database_takes_its_work_along(app):
    app.enqueue_many("plain", range(10))
    shell("mv store/store.db moved.db")
    app.close()
    assert stored("moved.db") == 10


def test_a_replacement_does_not_get_the_old_log(app):
    app.enqueue_many("plain", range(10))
    shell("mv empty.db store/store.db")
    with pytest.raises(StoreError):
        app.enqueue("plain", 10)
    app.enqueue("plain", 10)
    app.close()
    assert stored() == 1


def test_a_database_corrupted_by_an_overwrite_takes_no_more_work(app):
    app.enqueue_many("plain", range(5000))
    app.close()
    app.enqueue("plain", {"name": "first"})
    shell("cp empty.db store/store.db")
    for _ in range(3):
        with pytest.raises(StoreError):
            app.enqueue("plain", {"name": "first"})


def test_a_touched_database_goes_on_once_it_is_found_whole(app):
    app.enqueue("plain", {"name": "first"})
    os.utime(FILE, (1, 1))
    with pytest.raises(StoreError):
        app.enqueue("plain", 1)
    app.enqueue("plain", 1)
    app.close()
    assert stored() == 2
    assert os.listdir("store") == ["store.db"]


def test_a_database_without_a_log_is_guarded_once_it_gets_one(app):
    query("pragma journal_mode = delete")
    app.enqueue("plain", {"name": "first"})
    shell(f"{sys.executable} -m seqctl init --db {ENV['SEQ_DB_DSN']}")
    app.enqueue("plain", 1)
    app.enqueue("plain", 2)
    shutil.copy(FILE, "copy.db")
    assert producer("own", 1).wait() == 0
    app.enqueue("plain", 3)
    app.close()
    assert stored() == 5


def test_a_process_that_exits_leaves_one_whole_file_and_prints_nothing(app):
    process = python("-c", "import seqctl; app = seqctl.App(); app.enqueue('a', 1)", stderr=subprocess.PIPE)
    assert process.communicate()[1] == ""
    assert os.listdir("store") == ["store.db"]
    assert stored() == 1


def test_reconnecting_leaks_no_descriptors(app, start):
    start()
    counts = []
    for _ in range(20):
        app.enqueue("plain", {"name": "a"})
        app.close()
        counts.append(psutil.Process().num_fds())
    assert counts[-1] <= counts[0]


def test_it_works_without_ofd_locks(app, start):
    prelude = "import fcntl; vars(fcntl).pop('F_OFD_SETLK', None); vars(fcntl).pop('F_OFD_GETLK', None)\n"
    Path("portable.py").write_text(prelude + "from tests.process.file_tasks import app\n")
    query("insert into things values (1, 'new')")
    app.send("rows", {"id": 1})
    app.enqueue("plain", {"name": "job"})
    worker = start(tasks="portable")
    wait_for(lambda: sorted(lines("ran")) == ["job", "row1"])
    shell("rm store/store.db")
    assert worker.wait(20) == 3


def test_an_old_sqlite_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(InvalidInputError, match=r"SQLite 3\.34\.1.*3\.35"):
        App(ENV["SEQ_DB_DSN"]).enqueue("plain", 0)
