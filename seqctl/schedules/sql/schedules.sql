-- Schedules and their ticks. `claims` is the fencing token, as it is for jobs.

-- name: schedule_columns
id, app, name, timing, action, next_run_at, lease_until, last_run_at, last_outcome, last_detail, failures, failing_since,
claims, versions, in_force, retired_at, heir, :now

-- name: declared_schedules
-- Those that come from workers' code.
select {schedule_columns} from seqctl.schedules where versions is not null order by id;

-- name: schedules_named
select {schedule_columns} from seqctl.schedules where name = any(:names);

-- name: add_schedule
insert into seqctl.schedules (app, name, timing, action, next_run_at) values (:app, :name, :timing, :action, :next_run_at)
on conflict (name, app) do nothing;

-- name: declare_schedule
-- Applies only if no other worker has written since the row was read. A schedule that comes back has missed its tick
-- through no fault, so that tick is due now and is not overdue.
update seqctl.schedules
set app = :app, versions = :versions, in_force = :in_force, retired_at = null, heir = :heir,
    next_run_at = case when retired_at is not null and next_run_at < :now then :now else next_run_at end
where id = :id and versions = :former_versions and in_force = :former_in_force;

-- name: name_heir
update seqctl.schedules set heir = :heir where id = :id;

-- name: retire_schedule
update seqctl.schedules set retired_at = :now where id = :id and retired_at is null;

-- name: replan_schedule
-- For a new declaration. The token shows that no tick has run since the row was read.
update seqctl.schedules
set claims = claims + 1, timing = :timing, action = :action, next_run_at = :next_run_at,
    position = case when action = :action then position end
where id = :id and claims = :token and in_force = :declaration;

-- name: remove_schedule
delete from seqctl.schedules where id = :id;

-- name: claim_tick
-- The conditions are checked again under the row lock, so of all the workers that try, one gets the tick. The tick counts
-- as interrupted until it is settled or released.
update seqctl.schedules set claims = claims + 1, lease_until = :now + :lease, interruptions = interruptions + 1
where id = :id and (lease_until is null or lease_until <= :now)
  and (:early = 1 or (next_run_at <= :now and in_force = :declaration and timing = :timing and action = :action))
returning claims, next_run_at, case when action = :action then position end, interruptions - 1, :now;

-- name: renew_tick
update seqctl.schedules set lease_until = :now + :lease where id = :id and claims = :token returning id;

-- name: release_tick
update seqctl.schedules set claims = claims + 1, lease_until = :now + :delay, interruptions = interruptions - 1
where id = :id and claims = :token
returning id;

-- name: record_timeout
-- The tick's code is still running, so it keeps its lease and its token.
update seqctl.schedules set last_run_at = :now, last_outcome = 'failed', last_detail = :detail
where id = :id and claims = :token
returning id;

-- name: settle_tick
-- A run by hand may come from another version of the app, whose timing and position must not replace those in force.
update seqctl.schedules
set claims = claims + 1, lease_until = null, interruptions = :interruptions,
    last_run_at = :now, last_outcome = :outcome, last_detail = :detail,
    failures = case when :outcome = 'failed' then failures + 1 else 0 end,
    failing_since = case when :outcome = 'failed' then coalesce(failing_since, :now) end,
    next_run_at = case when timing = :timing then :next_run_at else next_run_at end,
    position = case when action = :action then :position else position end
where id = :id and claims = :token
returning id;

-- name: job_not_started
-- Unless it is in :queue, a job counts only in its type's present queue. One left in a former queue may never start.
select id from seqctl.jobs j
where id = :id and state in ('new', 'parked', 'ready') and attempts = 0 and (expires_at is null or expires_at > :now)
  and case when cast(:queue as text) is not null then queue = cast(:queue as text)
           else queue in (select t.queue from seqctl.types t where t.type = j.type)
                or not exists (select 1 from seqctl.types t where t.type = j.type) end;
