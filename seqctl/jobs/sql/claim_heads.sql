-- The head scan: finding out where the due jobs are. claim.sql explains bands and stages.

-- name: partition_heads
-- The first job of each of these types at priority 0, above it and below it. It passes over expired jobs that maintenance
-- has yet to delete, so that claims, which hold locks, need not.
with ranges as (
    select * from jsonb_to_recordset(:routes::jsonb) as t (queue text, type text), (values (0), (1)) as n (network)
)
select r.queue, r.type, r.network, j.* from ranges r, lateral (
    (select priority, run_at, id from seqctl.jobs
     where state = 'ready' and queue = r.queue and type = r.type and requires_network = r.network and priority = 0
       and {not_expired}
     order by run_at, id limit 1)) j
union all
select r.queue, r.type, r.network, j.*
from (select * from jsonb_array_elements_text(:queues::jsonb) as q (name), (values (1), (-1)) as b (band)
      where exists (select from seqctl.jobs where {ranked} and queue = q.name and {band} = b.band and {stage} = -1 offset 0)
      offset 0) b
join ranges r on r.queue = b.name, lateral (
    select priority, run_at, id from seqctl.jobs
    where {ranked} and queue = r.queue and {band} = b.band and {stage} = -1 and type = r.type
      and requires_network = r.network and {not_expired}
    order by priority desc, run_at, id limit 1) j;

-- name: queue_bands
(select name, band from jsonb_array_elements_text(:queues::jsonb) as q (name), (values (1), (-1)) as b (band)) q

-- name: ranked_summary
-- For each queue and band: whether it has a due job of any type, and when its next sleeping job is due.
select q.name, q.band,
       (select 1 from seqctl.jobs where {ranked} and queue = q.name and {band} = q.band and {stage} <= :now limit 1),
       (select run_at from seqctl.jobs
        where {ranked} and queue = q.name and {band} = q.band and {stage} > 0 and {not_expired} order by {stage} limit 1)
from {queue_bands};

-- name: wake
-- Moves sleeping jobs whose time has come to where claims read. It skips those that another worker is waking.
update seqctl.jobs set woken_at = :now
where ctid = any(array(
    select ctid from seqctl.jobs
    where {ranked} and queue = :queue and {band} = :band and {stage} between 1 and :now and {not_expired}
    limit :limit for update skip locked))
returning 1;

-- name: urgent_keyed_jobs
-- When there are more new keyed jobs than one scan admits, these need not wait for their turn.
select id, order_key from seqctl.jobs
where {ranked} and queue = :queue and {band} = 1 and {stage} = 0 and {not_expired} limit :limit;

-- name: entries_read
-- Two running totals for this connection: the entries read from the ranked index, and from the others that claims read.
-- They include dead entries for as long as some snapshot may need them.
select pg_stat_get_xact_tuples_returned('seqctl.seqctl_jobs_ranked'::regclass),
       pg_stat_get_xact_tuples_returned('seqctl.seqctl_jobs_ready'::regclass)
       + pg_stat_get_xact_tuples_returned('seqctl.seqctl_jobs_new'::regclass);

-- name: any_left
-- For --drain, in one snapshot, so that a job that changes state meanwhile is seen in one state or the other:
-- a ready job of ours, a keyed job that nobody has admitted yet, a running job that may come back or pass its order key
-- to one of ours, or an expired job that holds an order key until maintenance deletes it.
select 1
where exists (select from jsonb_to_recordset(:routes::jsonb) as t (queue text, type text)
              where 1 = (select 1 from seqctl.jobs j
                         where state = 'ready' and j.queue = t.queue and j.type = t.type and requires_network <= :online
                         order by requires_network, priority desc, run_at, id limit 1))
   or exists (select from seqctl.jobs where state = 'new' and queue = any(:queues))
   or exists (select from seqctl.jobs
              where (state = 'active' or overrun_at is not null) and queue || '' = any(:queues)
                and (type = any(:types) or order_key is not null))
   or exists (select from seqctl.jobs
              where expires_at is not null and state in ('new', 'parked', 'ready') and expires_at <= :now
                and queue || '' = any(:queues) and order_key || '' is not null);

-- name: any_pending
-- Whether a queue has a pending job. It reads one entry from each of two indexes, however large the table is.
select 1
where exists (select 1 from seqctl.jobs where state = 'ready' and queue = :queue)
   or exists (select 1 from seqctl.jobs where state in ('new', 'parked') and queue = :queue);
