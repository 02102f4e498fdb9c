-- name: key_matches
-- A column with no declared type tells 7 from '7', so try both.
in (:key, case when cast(cast(:key as integer) as text) = :key then cast(:key as integer) end)

-- name: lock_row
-- SQLite has no row locks. messages/locks.py takes one in a file beside the database.
select {is_todo}, t.* from {table} as t where t.{column} {key_matches};
