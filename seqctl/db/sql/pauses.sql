-- Paused queues. Claims share one advisory lock and a pause takes it alone, so a pause waits for claims under way.

-- name: lock_for_claim
-- Precedes every claim, as a statement of its own, so that the claim's snapshot sees any pause that it waited for.
select pg_advisory_xact_lock_shared(1936028003, -2);

-- name: lock_out_claims
select pg_advisory_xact_lock(1936028003, -2);

-- name: pause
insert into seqctl.pauses (queue, reason, until) values (:queue, :reason, :now + cast(:length as bigint))
on conflict (queue) do update set reason = excluded.reason, until = excluded.until;

-- name: resume
delete from seqctl.pauses where queue = :queue returning until is null or until > :now;

-- name: wake_all_workers
select pg_notify('seqctl_jobs', '') is null, pg_notify('seqctl_messages', '') is null;

-- name: pauses
select queue, reason, until from seqctl.pauses where until is null or until > :now;
