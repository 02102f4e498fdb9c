-- Schedules and their ticks. `claims` is the fencing token, as it is for jobs.

-- name: declare_schedule
-- A restart keeps the next run; only a change of timing moves it.
insert into seqctl.schedules as s (name, timing, action, owner, next_run_at)
values (:name, :timing, :action, :owner, :first_run_at)
on conflict (name) do update set timing = excluded.timing, action = excluded.action, owner = excluded.owner,
    next_run_at = case when s.timing = excluded.timing then s.next_run_at else excluded.next_run_at end;

-- name: forget_schedules
delete from seqctl.schedules where owner = :owner and not (name = any(:keep));

-- name: schedules
select name, timing, action, next_run_at, lease_until, last_run_at, last_outcome, last_detail, :now from seqctl.schedules;

-- name: claim_tick
-- The conditions are checked again under the row lock, so of all the workers that try, one gets the tick.
update seqctl.schedules set claims = claims + 1, lease_until = :now + :lease
where name = :name and (next_run_at <= :now or :early = 1) and (lease_until is null or lease_until <= :now)
returning claims, next_run_at, position, :now;

-- name: renew_tick
update seqctl.schedules set lease_until = :now + :lease where name = :name and claims = :token returning name;

-- name: release_tick
update seqctl.schedules set claims = claims + 1, lease_until = null where name = :name and claims = :token returning name;

-- name: record_timeout
-- The tick's code is still running, so it keeps its lease and its token.
update seqctl.schedules set last_run_at = :now, last_outcome = 'failed', last_detail = :detail
where name = :name and claims = :token
returning name;

-- name: settle_tick
update seqctl.schedules
set claims = claims + 1, lease_until = null, next_run_at = :next_run_at, last_run_at = :now,
    last_outcome = :outcome, last_detail = :detail, position = :position
where name = :name and claims = :token
returning name;

-- name: job_locks
-- When each job of open-sequence's scheduler last ran. Postgres only.
select job, case when last_run_at is not null
                 then (date_part('epoch', least(greatest(last_run_at, 'epoch'), '9999-12-30')) * 1000000)::bigint end
from seq.job_locks;
