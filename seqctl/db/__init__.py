"""Connecting to Postgres and SQLite, and running named statements on either."""
