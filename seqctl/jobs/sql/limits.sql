-- The concurrency and rate limits of types. See jobs/limits.py.

-- name: of_our_app
-- Leaves out the record t if :worker has declared its type under another app.
not exists (select 1 from seqctl.declarations d
            where d.worker_id = :worker and d.kind = 'jobs' and d.name = t.type and d.app <> t.app)

-- name: limited_types
select type, concurrency from seqctl.types t where (concurrency is not null or rate_max is not null) and {of_our_app};

-- name: lock_limits
-- A worker that finds a type's row locked comes back in a moment, and meanwhile claims other types.
select type, app, concurrency, rate_max, rate_per_ms, starts from seqctl.types t
where type = any(:types) and {of_our_app}
for update skip locked;

-- name: app_of_holder
-- The app whose worker holds the job j, or null if that worker has gone.
(select d.app from seqctl.declarations d where d.worker_id = j.worker_id and d.kind = 'jobs' and d.name = j.type)

-- name: count_active
-- Runs as a statement after lock_limits, so that it sees the claims of whoever held the lock before.
select type, {app_of_holder}, running
from (select type, worker_id, count(*) as running from seqctl.jobs where (state = 'active' or overrun_at is not null) and type = any(:types)
      group by type, worker_id) j;

-- name: record_starts
update seqctl.types set starts = :starts where type = :type and app = :app;
