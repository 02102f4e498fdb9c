-- Finding due jobs, and taking them.
--
-- A partition is the ready jobs of one queue, type, requires_network and priority: one range of the index
-- seqctl_jobs_ready. A claim names its partitions, so it never reads jobs that are delayed, limited or unhandled.

-- name: claim
-- Takes up to :count jobs from one partition, from the cursor (:run_at_0, :id_0) on. The rows are named by an array,
-- because on stale statistics a join could run the locking scan again and take more. Each column costs SQLite about 2%
-- of a drain, so those that only an idempotency key needs are left out unless the worker has an HTTP handler.
update seqctl.jobs
set state = 'active', claims = claims + 1, lease_until = :now + :lease, worker_id = :worker, progress = null
where ctid = any(array(
    select ctid from seqctl.jobs
    where state = 'ready' and queue = :queue
      and type = :type_0 and requires_network = :network_0 and priority = :priority_0
      and (run_at, id) >= (:run_at_0, :id_0) and run_at <= :now and (expires_at is null or expires_at > :now)
      and not exists (select from seqctl.pauses p where p.queue = :queue and (p.until is null or p.until > :now))
    order by run_at, id limit :count_0
    for update skip locked))
returning id::text, queue, claims, convert_to(payload, 'UTF8'), attempts + 1, type, priority, run_at,
          requires_network, order_key, dedupe_key, interruptions, overrides, history
          , created_at, edited_at  -- optional
;

-- name: claim_merged
-- The same for several partitions of one priority. {partitions} is a UNION ALL of copies of `partition`, numbered _0,
-- _1 and so on. Each is in order already, so the database merges them without reading more than it takes.
update seqctl.jobs
set state = 'active', claims = claims + 1, lease_until = :now + :lease, worker_id = :worker, progress = null
where ctid = any(array(
    select place from ({partitions} order by run_at, id limit :count) oldest
    where not exists (select from seqctl.pauses p where p.queue = :queue and (p.until is null or p.until > :now))))
returning id::text, queue, claims, convert_to(payload, 'UTF8'), attempts + 1, type, priority, run_at,
          requires_network, order_key, dedupe_key, interruptions, overrides, history
          , created_at, edited_at  -- optional
;

-- name: partition
-- Rows are locked in a condition, because Postgres treats the output of FOR UPDATE as unsorted, and would lock every
-- partition in full to sort it. The columns are compared again under the lock, in case the job has just changed hands.
select * from (
    select ctid as place, run_at, id from seqctl.jobs j
    where state = 'ready' and queue = :queue
      and type = :type_0 and requires_network = :network_0 and priority = :priority_0
      and (run_at, id) >= (:run_at_0, :id_0) and run_at <= :now and (expires_at is null or expires_at > :now)
      and exists (select from seqctl.jobs k where k.ctid = j.ctid and k.state || '' = 'ready' and k.claims = j.claims
                  for update skip locked)
    order by run_at, id limit :count_0
) due

-- name: unlimited_partition
-- Empty: Postgres needs the LIMIT to merge, so it uses `partition` for all.

-- name: partition_heads
-- The head scan: the first job of each partition of these types, by one index probe for each priority in use, from
-- the highest down. It stops after 32 priorities that have a due job. It passes over expired jobs that maintenance
-- has yet to delete, so that claims, which hold locks, need not.
with recursive heads (queue, type, network, id, due_above) as (
    select t.queue, t.type, n.network,
           (select id from seqctl.jobs j
            where state = 'ready' and j.queue = t.queue and j.type = t.type and requires_network = n.network
              and (expires_at is null or expires_at > :now)
            order by priority desc, run_at, id limit 1),
           0
    from jsonb_to_recordset(:routes::jsonb) as t (queue text, type text), (values (0), (1)) as n (network)
    union all
    select h.queue, h.type, h.network,
           (select j.id from seqctl.jobs j
            where j.state = 'ready' and j.queue = h.queue and j.type = h.type and j.requires_network = h.network
              and (j.expires_at is null or j.expires_at > :now)
              and j.priority < (select priority from seqctl.jobs where id = h.id)
            order by j.priority desc, j.run_at, j.id limit 1),
           h.due_above + (select (run_at <= :now)::integer from seqctl.jobs where id = h.id)
    from heads h where h.id is not null and h.due_above < 32
)
select queue, type, network, (select priority from seqctl.jobs where id = h.id),
       (select run_at from seqctl.jobs where id = h.id), id
from heads h where id is not null;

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
              where state = 'active' and queue || '' = any(:queues) and (type = any(:types) or order_key is not null))
   or exists (select from seqctl.jobs
              where expires_at is not null and state in ('new', 'parked', 'ready') and expires_at <= :now
                and queue || '' = any(:queues) and order_key || '' is not null);

-- name: any_pending
-- Whether a queue has a pending job. It reads one entry from each of two indexes, however large the table is.
select 1
where exists (select 1 from seqctl.jobs where state = 'ready' and queue = :queue)
   or exists (select 1 from seqctl.jobs where state in ('new', 'parked') and queue = :queue);
