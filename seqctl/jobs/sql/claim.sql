-- Finding due jobs, and taking them.

-- name: lane
j.state = 'ready' and j.queue = h.queue and j.type = h.type and j.requires_network = h.network

-- name: survey
-- The first job of each line: one probe of seqctl_jobs_ready for each priority in use, from the top.
with recursive heads (queue, type, network, id, due) as (
    select queue, type, network,
           (select id from seqctl.jobs j {using seqctl_jobs_ready} where $lane
            order by priority desc, run_at, id limit 1), 0
    from {rows :lanes queue text, type text, network integer} h
    union all
    select h.queue, h.type, h.network,
           (select j.id from seqctl.jobs j {using seqctl_jobs_ready} where $lane and j.priority < $head_priority
            order by j.priority desc, j.run_at, j.id limit 1),
           h.due + (select case when f.run_at <= {now} then 1 else 0 end from seqctl.jobs f where f.id = h.id)
    from heads h where h.id is not null and h.due < 32
)
select queue, type, network, $head_priority, (select f.run_at from seqctl.jobs f where f.id = h.id), id
from heads h where id is not null;

-- name: head_priority
(select f.priority from seqctl.jobs f where f.id = h.id)

-- name: surroundings
-- What else a worker must know, as (what, queue or type, detail).
select 'now', cast({now} as text), null
union all
select 'paused', queue, null from seqctl.pauses where until is null or until > {now}
union all
select 'limited', type, cast(concurrency as text) from seqctl.types where concurrency is not null or rate_max is not null;

-- name: inbox
-- BETWEEN keeps queue in the sort, which the primary key then cannot provide.
select id, order_key from seqctl.jobs {using seqctl_jobs_new}
where state = 'new' and queue between :queue and :queue and $unexpired order by queue, id limit :size;

-- name: in_line
state = 'ready' and queue = :queue and type = :type_$i and requires_network = :network_$i and priority = :priority_$i
and (run_at, id) >= (:run_at_$i, :id_$i) and run_at <= {now} and $unexpired

-- name: claim
-- Rows are named by an array, so that stale statistics cannot make it take more than it was asked for.
update seqctl.jobs
set state = 'active', claims = claims + 1, lease_until = {now} + :lease, worker = :worker, progress = null
where {rowid} {among
    select place from ($picked) picked
    where {unpaused :queue}}
returning cast(id as text), queue, claims, {bytes payload}, attempts + 1, type, priority, run_at,
          requires_network, order_key, interruptions, overrides, history;

-- name: only_line
select {rowid} as place from seqctl.jobs {using seqctl_jobs_ready} where $in_line
order by run_at, id limit :room_$i {for_update skip locked}

-- name: merged
-- $lines is a UNION ALL of lines of one priority, each already in order, which the database merges without reading
-- more than it takes.
$lines order by run_at, id limit :count

-- name: capped_line
select * from (
    select {rowid} as place, run_at, id from seqctl.jobs j {using seqctl_jobs_ready} where $in_line $and_locked
    order by run_at, id limit :room_$i
) line

-- name: lock_limits
-- A worker that finds a type's row locked comes back in a moment, and meanwhile claims other types.
select type, concurrency, rate_max, rate_per_ms, starts from seqctl.types
where type {in :types text} {for_update skip locked};

-- name: count_active
-- In a statement after the lock, so that it sees the claims of whoever held it.
select {now}, t.type, (select count(*) from seqctl.jobs j {using seqctl_jobs_active}
                       where j.state = 'active' and j.type = t.type and t.counted = 1)
from {rows :types type text, counted integer} t;

-- name: record_starts
update seqctl.types set starts = :starts where type = :type;
