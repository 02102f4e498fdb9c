-- SQLite has no schemas, roles or statement timeouts, and a migration holds its only write lock, so these are empty.

-- name: wait_without_limit
-- name: limit_lock_waits
-- name: create_schema
-- name: lock_tables
-- name: require_version
-- name: require_no_workers
-- name: remember_tables
-- name: copy_grants
