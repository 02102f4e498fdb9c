"""A SQLite file that cannot grow while a file named `full` lies beside it, as on a full disk."""

import sqlite3
from pathlib import Path

NAME = "store.db"  # other files are not limited


def connector(folder):
    """A replacement for `sqlite3.connect`. SQLite's size limit is set on each connection, not in the file."""

    class Limited(sqlite3.Connection):
        def execute(self, sql, *values):
            if sql.startswith("begin"):
                super().execute(f"pragma max_page_count = {1 if Path(folder, 'full').exists() else 2**30}")
            return super().execute(sql, *values)

    def connect(database, *args, **options):
        limited = {"factory": Limited} if NAME in str(database) else {}
        return unlimited(database, *args, **limited | options)

    unlimited = sqlite3.connect
    return connect
