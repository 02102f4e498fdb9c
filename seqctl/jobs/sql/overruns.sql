-- Jobs whose attempt has timed out while its code runs on.
--
-- Such a job has `overrun_at` set, and keeps its worker, lease and token. With attempts left it stays active, so no
-- claim can take it, and it is later settled or recovered like any active job. After its last attempt it is failed,
-- but still holds its order key and counts against its type's limit.

-- name: record_timeout
-- Checking overrun_at makes it safe to repeat after a lost reply.
update seqctl.jobs
set overrun_at = :now, state = cast(:state as text), attempts = attempts + :attempts_used,
    run_at = coalesce(:now + cast(:delay as bigint), run_at), last_error = :error,
    failed_at = case when cast(:history_after as text) is null then failed_at else :now end,
    history = coalesce(cast(:history_before as text) || :now || cast(:history_after as text), history)
where id = :id and claims = :token and overrun_at is null;

-- name: end_failed_overrun
update seqctl.jobs set overrun_at = null, lease_until = null, external_id = null, claims = claims + 1, last_error = :error
where id = :id and claims = :token and state || '' = 'failed'
returning id;

-- name: note_late_finish
-- For a job that was let go while its code ran on, as hung code is. That raised `claims` once, and a retry or an edit
-- would have raised it again.
update seqctl.jobs set last_error = :error where id = :id and claims - 1 = :token and state || '' = 'failed'
returning id;

-- name: leave_failed_overrun
-- For a worker that is about to exit: a last, short lease, after which recovery lets go of the job.
update seqctl.jobs set lease_until = :now + :lease, claims = claims + 1
where id = :id and claims = :token and state || '' = 'failed'
returning id;

-- name: lost_failed_overruns
select id from seqctl.jobs
where (state = 'active' or overrun_at is not null) and state || '' = 'failed' and lease_until <= :now limit 500;

-- name: recover_failed_overruns
update seqctl.jobs set overrun_at = null, lease_until = null, external_id = null, claims = claims + 1
where id = any(:ids) and state || '' = 'failed' and lease_until <= :now
returning id;
