-- One writer at a time: the locks that Postgres needs are empty here.

-- name: tables
select count(*) filter (where name = 'seqctl_schema_version'),
       count(*) filter (where name = 'seq_queue_messages'),
       0, 0
from sqlite_master;

-- name: lock_schema
-- name: allow_claims
-- name: stop_claims
-- name: oldest_transaction
