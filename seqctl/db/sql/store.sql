-- About the database itself: its clock, its schema and its identity.
-- Advisory locks of the class 1936028003 are seqctl's.

-- name: now
select :now;

-- name: version
select version from seqctl.schema_version;

-- name: oldest_compatible
select oldest_compatible from seqctl.schema_version;

-- name: v1_workers report
-- The live workers of a store that has schema version 1.
select id, report from seqctl.workers where heartbeat_at >= :now - :lost_after order by started_at, id;

-- name: identity
select id, last_v1_job_id, last_v1_message_id from seqctl.store;

-- name: tables
-- Reads the catalog's rows, because to_regclass() would answer from a cache that predates the lock we waited for.
select count(*) filter (where nspname = 'seqctl' and relname = 'schema_version'),
       count(*) filter (where nspname = 'seq' and relname = 'queue_messages'),
       count(*) filter (where nspname = 'seq' and relname = 'job_locks'),
       count(*) filter (where nspname = 'seqctl' and not (has_schema_privilege(n.oid, 'usage')
                                                          and has_table_privilege(c.oid, 'select')))
from pg_class c join pg_namespace n on n.oid = c.relnamespace
where relname in ('schema_version', 'queue_messages', 'job_locks');

-- name: lock_schema
-- Two CREATE ... IF NOT EXISTS at the same time can collide, so migrations take turns.
select pg_advisory_xact_lock(1936028003, -1);

-- name: oldest_transaction report
-- The session that holds back vacuum the most. Other roles' start times show only to members of pg_read_all_stats.
select pid, cast(date_part('epoch', now() - xact_start) * 1000 as bigint),
       greatest(age(backend_xmin), age(backend_xid)), application_name
from pg_stat_activity
where datname = current_database() and pid <> pg_backend_pid() and backend_type is distinct from 'autovacuum worker'
  and (backend_xmin is not null or backend_xid is not null)
order by 3 desc, 2 desc nulls last limit 1;
