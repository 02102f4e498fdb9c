-- Reading open-sequence's own tables. Postgres only. `{rows}` is a table with null for each column that cannot be read.

-- name: open_sequence_columns report
select relname, attname, has_schema_privilege(n.oid, 'usage') and has_column_privilege(c.oid, attnum, 'select')
from pg_class c join pg_namespace n on n.oid = relnamespace join pg_attribute on attrelid = c.oid
where nspname = 'seq' and relname = any(:tables) and attnum > 0 and not attisdropped;

-- name: open_sequence_job_locks report
select job, date_part('epoch', last_run_at) from {rows} as job_locks;

-- name: open_sequence_flags report
select key, count(*) filter (where not value), date_part('epoch', min(updated_at) filter (where not value))
from {rows} as flags group by key order by key;

-- name: open_sequence_webhook_endpoints report
select count(*), date_part('epoch', min(disabled_at)), min(disabled_reason)
from {rows} as endpoints where status = 'disabled' and disabled_reason is not null;

-- name: failure_totals
-- Of `outcomes`, whose `age` is in seconds, and null when it is not known.
select (select count(*) from newest),
       count(*) filter (where state = 'failed'),
       count(*) filter (where state = 'retrying'),
       count(*) filter (where state <> 'done' and age < :recent_s),
       count(*) filter (where state = 'done' and age < :recent_s),
       -- The first failure since the last success, or else the first of all.
       coalesce(max(age) filter (where state <> 'done' and age < (select min(age) from outcomes where state = 'done')),
                max(age) filter (where state <> 'done')),
       mode() within group (order by left(error, 500)) filter (where state <> 'done')
from outcomes where state = 'retrying' or (state is not null and coalesce(age, 0) < :window_s)

-- name: open_sequence_runs report
-- No index finds failures. Ids begin with the time, so the primary key finds the newest rows instead.
with newest as (select * from {rows} as runs order by id desc limit :most),
outcomes as materialized (
    select case when cast(status as text) in ('failed', 'needs_review') then 'failed'
                when cast(status as text) = 'done' then 'done' end as state,
           (select cast(:now as double precision) / 1000000) - date_part('epoch', coalesce(finished_at, created_at)) as age, error
    from newest
)
{failure_totals};

-- name: open_sequence_webhook_deliveries report
-- Pending ones have an index, so a delivery that keeps failing is seen however many have been made since.
with newest as (select * from {rows} as deliveries order by id desc limit :most),
pending as (select * from {rows} as deliveries where status = 'pending' order by next_attempt_at desc limit :most),
outcomes as materialized (
    select case when status = 'failed' then 'failed' when status = 'delivered' then 'done'
                when status = 'pending' and attempts >= 2 then 'retrying' end as state,
           (select cast(:now as double precision) / 1000000) - date_part('epoch', created_at) as age, last_error as error
    from (select * from newest where status <> 'pending' union all select * from pending) as deliveries
)
{failure_totals};
