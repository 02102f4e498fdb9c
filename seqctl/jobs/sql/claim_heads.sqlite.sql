-- name: partition_heads
with ranges as (
    select json_extract(value, '$.queue') as queue, json_extract(value, '$.type') as type, network
    from json_each(:routes), (select 0 as network union all select 1)
)
select r.queue, r.type, r.network, j.priority, j.run_at, j.id from ranges r cross join seqctl_jobs j on j.id = (
    select id from seqctl_jobs indexed by seqctl_jobs_ready
    where state = 'ready' and queue = r.queue and type = r.type and requires_network = r.network and priority = 0
      and {not_expired}
    order by run_at, id limit 1)
union all
select r.queue, r.type, r.network, j.priority, j.run_at, j.id
from {queue_bands} cross join ranges r on r.queue = q.name cross join seqctl_jobs j on j.id = (
    select id from seqctl_jobs indexed by seqctl_jobs_ranked
    where {ranked} and queue = r.queue and {band} = q.band and {stage} = -1 and type = r.type
      and requires_network = r.network and {not_expired}
    order by priority desc, run_at, id limit 1)
where exists (select 1 from seqctl_jobs indexed by seqctl_jobs_ranked
              where {ranked} and queue = q.name and {band} = q.band and {stage} = -1);

-- name: queue_bands
(select value as name, band from json_each(:queues), (select 1 as band union all select -1)) q

-- name: wake
update seqctl_jobs set woken_at = :now
where id in (select id from seqctl_jobs indexed by seqctl_jobs_ranked
             where {ranked} and queue = :queue and {band} = :band and {stage} between 1 and :now and {not_expired}
             limit :limit)
returning 1;

-- name: entries_read
-- SQLite's indexes have no dead entries.
select 0, 0;

-- name: any_left
select 1
where exists (select 1 from json_each(:routes) t cross join seqctl_jobs j indexed by seqctl_jobs_ready
              where state = 'ready' and j.queue = json_extract(t.value, '$.queue')
                and j.type = json_extract(t.value, '$.type') and requires_network <= :online)
   or exists (select 1 from seqctl_jobs indexed by seqctl_jobs_new
              where state = 'new' and queue in (select value from json_each(:queues)))
   or exists (select 1 from seqctl_jobs indexed by seqctl_jobs_active
              where (state = 'active' or overrun_at is not null) and queue in (select value from json_each(:queues))
                and (type in (select value from json_each(:types)) or order_key is not null))
   or exists (select 1 from seqctl_jobs indexed by seqctl_jobs_expiry
              where expires_at is not null and state in ('new', 'parked', 'ready') and expires_at <= :now
                and queue in (select value from json_each(:queues)) and order_key is not null);

-- name: any_pending
select 1
where exists (select 1 from seqctl_jobs indexed by seqctl_jobs_ready where state = 'ready' and queue = :queue)
   or exists (select 1 from seqctl_jobs indexed by seqctl_jobs_waiting_for_key where state in ('new', 'parked') and queue = :queue);
