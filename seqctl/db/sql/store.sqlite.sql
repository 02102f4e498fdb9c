-- name: tables
select count(*) filter (where name = 'seqctl_schema_version'),
       count(*) filter (where name = 'seq_queue_messages'),
       0, 0
from sqlite_master;

-- SQLite has one writer at a time and no vacuum to hold back, so these are empty.

-- name: lock_schema
-- name: oldest_transaction
