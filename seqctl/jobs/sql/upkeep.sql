-- Lost leases, expiry and retention.

-- name: lost
-- By type too, which may have changed queue since. The last column: its worker had said that it was shutting down, so the job is not to blame.
select $record, coalesce((select w.draining from seqctl.workers w where w.id = j.worker), 0)
from seqctl.jobs j {using seqctl_jobs_active}
where state = 'active' and lease_until <= {now} and (queue || '' {in :queues text} or type || '' {in :types text}) limit 500;

-- name: take_over
-- Checks the lease again under the row lock: its worker may have renewed since we looked. The new token is
-- negative, which no worker's ever is, and the settle that follows in this transaction makes it positive.
update seqctl.jobs set claims = -claims where {fenced claims} and lease_until <= {now};

-- name: overdue
select id, queue, order_key from seqctl.jobs {using seqctl_jobs_expiry}
where expires_at is not null and $pending and expires_at <= {now} and queue || '' {in :queues text}
order by expires_at limit 500;

-- name: expire
-- Skips a row that a caller's open transaction has locked with free_dedupe_key.
delete from seqctl.jobs
where id {among
    select id from seqctl.jobs
    where id {in :ids bigint} and $still_pending and expires_at <= {now} {for_update skip locked}}
returning $record;

-- name: past_retention report
select id from (
    select id, failed_at, row_number() over (order by failed_at desc, id desc) as place
    from seqctl.jobs where state = 'failed' and queue = :queue
) f
where place > cast(:max_failed as bigint) or failed_at <= {now} - cast(:ttl as bigint) limit 20000;

-- name: has_work
-- Beyond what is ready: jobs that other workers hold, and may lose, and jobs waiting behind those.
select 1 from seqctl.jobs {using seqctl_jobs_active}
where state = 'active' and queue || '' {in :queues text} and (type {in :types text} or order_key is not null) limit 1;
