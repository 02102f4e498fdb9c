"""Messages in Postgres and SQLite."""
