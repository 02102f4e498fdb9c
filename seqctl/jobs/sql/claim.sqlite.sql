-- name: claim
update seqctl_jobs
set state = 'active', claims = claims + 1, lease_until = :now + :lease, worker_id = :worker, progress = null
where id in (
    select id from seqctl_jobs indexed by seqctl_jobs_ready
    where state = 'ready' and queue = :queue
      and type = :type_0 and requires_network = :network_0 and priority = :priority_0
      and (run_at, id) >= (:run_at_0, :id_0) and run_at <= :now and (expires_at is null or expires_at > :now)
      and not exists (select 1 from seqctl_pauses p where p.queue = :queue and (p.until is null or p.until > :now))
    order by run_at, id limit :count_0)
returning cast(id as text), queue, claims, cast(payload as blob), attempts + 1, type, priority, run_at,
          requires_network, order_key, dedupe_key, interruptions, overrides, history
          , created_at, edited_at  -- optional
;

-- name: claim_merged
update seqctl_jobs
set state = 'active', claims = claims + 1, lease_until = :now + :lease, worker_id = :worker, progress = null
where id in (
    select id from ({partitions} order by run_at, id limit :count)
    where not exists (select 1 from seqctl_pauses p where p.queue = :queue and (p.until is null or p.until > :now)))
returning cast(id as text), queue, claims, cast(payload as blob), attempts + 1, type, priority, run_at,
          requires_network, order_key, dedupe_key, interruptions, overrides, history
          , created_at, edited_at  -- optional
;

-- name: partition
select * from (
    select run_at, id from seqctl_jobs indexed by seqctl_jobs_ready
    where state = 'ready' and queue = :queue
      and type = :type_0 and requires_network = :network_0 and priority = :priority_0
      and (run_at, id) >= (:run_at_0, :id_0) and run_at <= :now and (expires_at is null or expires_at > :now)
    order by run_at, id limit :count_0
)

-- name: unlimited_partition
-- For a partition that may fill the whole claim. With a LIMIT of its own, SQLite reads it in full before merging.
select run_at, id from seqctl_jobs indexed by seqctl_jobs_ready
where state = 'ready' and queue = :queue
  and type = :type_0 and requires_network = :network_0 and priority = :priority_0
  and (run_at, id) >= (:run_at_0, :id_0) and run_at <= :now and (expires_at is null or expires_at > :now)

-- name: partition_heads
with recursive heads (queue, type, network, id, due_above) as (
    select t.queue, t.type, n.network,
           (select id from seqctl_jobs j indexed by seqctl_jobs_ready
            where state = 'ready' and j.queue = t.queue and j.type = t.type and requires_network = n.network
              and (expires_at is null or expires_at > :now)
            order by priority desc, run_at, id limit 1),
           0
    from (select json_extract(value, '$.queue') as queue, json_extract(value, '$.type') as type from json_each(:routes)) t,
         (select 0 as network union all select 1) n
    union all
    select h.queue, h.type, h.network,
           (select j.id from seqctl_jobs j indexed by seqctl_jobs_ready
            where j.state = 'ready' and j.queue = h.queue and j.type = h.type and j.requires_network = h.network
              and (j.expires_at is null or j.expires_at > :now)
              and j.priority < (select priority from seqctl_jobs where id = h.id)
            order by j.priority desc, j.run_at, j.id limit 1),
           h.due_above + (select run_at <= :now from seqctl_jobs where id = h.id)
    from heads h where h.id is not null and h.due_above < 32
)
select queue, type, network, (select priority from seqctl_jobs where id = h.id),
       (select run_at from seqctl_jobs where id = h.id), id
from heads h where id is not null;

-- name: any_left
select 1
where exists (select 1 from json_each(:routes) t cross join seqctl_jobs j indexed by seqctl_jobs_ready
              where state = 'ready' and j.queue = json_extract(t.value, '$.queue')
                and j.type = json_extract(t.value, '$.type') and requires_network <= :online)
   or exists (select 1 from seqctl_jobs indexed by seqctl_jobs_new
              where state = 'new' and queue in (select value from json_each(:queues)))
   or exists (select 1 from seqctl_jobs indexed by seqctl_jobs_active
              where state = 'active' and queue in (select value from json_each(:queues))
                and (type in (select value from json_each(:types)) or order_key is not null))
   or exists (select 1 from seqctl_jobs indexed by seqctl_jobs_expiry
              where expires_at is not null and state in ('new', 'parked', 'ready') and expires_at <= :now
                and queue in (select value from json_each(:queues)) and order_key is not null);

-- name: any_pending
select 1
where exists (select 1 from seqctl_jobs indexed by seqctl_jobs_ready where state = 'ready' and queue = :queue)
   or exists (select 1 from seqctl_jobs indexed by seqctl_jobs_waiting_for_key where state in ('new', 'parked') and queue = :queue);
