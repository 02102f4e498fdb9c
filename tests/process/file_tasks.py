"""Handlers that meddle with the store's files, and producers to run beside them. All use the current folder."""

import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path

from seqctl import App, Row

app = App()


def note(name, text):
    with open(name, "a") as file:
        file.write(f"{text}\n")


def copy_folder(scratch):
    shutil.copytree("store", scratch, dirs_exist_ok=True)
    shutil.make_archive(f"{scratch}/all", "zip", "store")
    with suppress(OSError), tarfile.open(f"{scratch}/all.tar", "w") as archive:  # a file may shrink meanwhile
        archive.add("store")


def reopen_files(_):
    """What a copy does to locks, thousands of times a second."""
    for path in Path("store").iterdir():
        path.open("rb").close()


def connect(_):
    with closing(sqlite3.connect("store/store.db", timeout=30)) as conn, conn:
        conn.execute("insert into notes values ('own connection')")


def fork(scratch):
    if not (child := os.fork()):
        reopen_files(scratch)
        os._exit(0)
    os.waitpid(child, 0)


def copy_file(scratch):
    shutil.copy("store/store.db", scratch)


@app.job("meddle", queue="meddle", timeout_ms=120_000)
def meddle(job):
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        while True:
            globals()[job.payload["how"]](scratch)
            note("meddled", os.getpid())
            if job.payload.get("once") or Path("stop").exists():
                return


@app.job("plain")
def plain(job):
    note("ran", job.payload["name"])


@app.consumer("rows", row=Row("things", key="id", todo={"state": "new"}))
def finish_row(message):
    note("ran", f"row{message.row['id']}")
    message.conn.execute("update things set state = 'done' where id = ?", [message.row["id"]])
    reopen_files(None)


def produce(how, count):
    """Each name is noted only once its job is acknowledged."""
    if how == "copying":
        threading.Thread(target=lambda: [reopen_files(None) for _ in iter(int, 1)], daemon=True).start()
    with closing(sqlite3.connect("store/store.db", timeout=30)) as conn:
        for number in range(count):
            with conn:
                app.enqueue("plain", {"name": f"{how}{number}"}, conn=conn if how == "conn" else None)
            note("acknowledged", f"{how}{number}")


if __name__ == "__main__":
    produce(sys.argv[1], int(sys.argv[2]))
