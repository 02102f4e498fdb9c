-- Finding the jobs that maintenance must settle: lost, expired, or failed long ago.

-- name: lost_jobs
-- Active jobs whose lease has ended, and whether their worker had said that it was shutting down. They are also
-- found by type, since the type may have moved to another queue.
select id, claims, coalesce((select w.draining from seqctl.workers w where w.id = j.worker_id), 0)
from seqctl.jobs j
where state = 'active' and lease_until <= :now and (queue || '' = any(:queues) or type || '' = any(:types))
limit 500;

-- name: take_over
-- Checks the lease again under the row lock, since its worker may have renewed it meanwhile. The token is negated,
-- so that only the settle that follows in this transaction matches it, and that makes it positive again.
update seqctl.jobs set claims = -claims
where id = any(:ids) and claims = (:tokens::jsonb ->> id::text)::bigint and lease_until <= :now;

-- name: expired_jobs
-- Skips a job that a caller's open transaction has locked to take its dedupe key.
select id from seqctl.jobs
where expires_at is not null and state in ('new', 'parked', 'ready') and expires_at <= :now and queue || '' = any(:queues)
order by expires_at limit 500
for update skip locked;

-- name: past_retention report
select id from (
    select id, failed_at, row_number() over (order by failed_at desc, id desc) as newness
    from seqctl.jobs where state = 'failed' and overrun_at is null and queue = :queue
) failed
where newness > cast(:max_failed as bigint) or failed_at <= :now - cast(:ttl as bigint) limit 20000;
