-- name: ranked
-- For IN, SQLite would build a table each time that it writes a job.
priority <> 0 and (state = 'new' or state = 'ready')

-- name: any_new
exists (select 1 from seqctl_jobs indexed by seqctl_jobs_new
        where state = 'new' and queue = :queue and (expires_at is null or expires_at > :now))

-- name: claim
update seqctl_jobs
set state = 'active', claims = claims + 1, started_at = :now, lease_until = :now + :lease, worker_id = :worker,
    progress = null
where id in (
    select id from seqctl_jobs indexed by seqctl_jobs_ready
    where state = 'ready' and queue = :queue and type = :type and requires_network = :network and priority = 0
      and (run_at, id) >= (:run_at, :id) and run_at <= :now and (expires_at is null or expires_at > :now)
    order by run_at, id
    -- As conditions, these would be tried again on every job of the partition if they failed.
    limit :count * (not exists (select 1 from seqctl_pauses p where p.queue = :queue and (p.until is null or p.until > :now))
      and not exists (
          select 1 from seqctl_jobs indexed by seqctl_jobs_ranked
          where priority <> 0 and (state = 'new' or state = 'ready') and queue = :queue and (case when priority > 0 then 1 else -1 end) = 1
            and (case when state = 'new' then 0 when run_at > coalesce(woken_at, created_at) then run_at else -1 end) <= :now)))
returning cast(id as text), queue, claims, cast(payload as blob), attempts + 1, type, priority, run_at,
          requires_network, order_key, dedupe_key, interruptions, overrides, history
          , created_at, edited_at  -- optional
;

-- name: claim_partitions
-- Empty: SQLite sets up only the parts of `claim_merged` that it runs.

-- name: claim_sweep
-- Empty: SQLite locks no rows, so `claim_merged` misses none.

-- name: claim_merged
-- A recursive query with ORDER BY is a priority queue, so SQLite merges as it reads. Each row leads to the next job of
-- its range. A range starts with a row that is no job, where n is 0. Partitions have the band 0.
with recursive merged (type, network, band, stage, room, n, priority, run_at, id) as (
    select json_extract(p.value, '$.type'), json_extract(p.value, '$.network'), 0, -1, r.room, 0,
           json_extract(p.value, '$.priority'), json_extract(p.value, '$.run_at'), json_extract(p.value, '$.id') - 1
    from json_each(:partitions) p left join rooms r on r.type = json_extract(p.value, '$.type')
    union all
    select t.value, network, band, stage, case when stage = 0 and r.room is not 0 then -1 else r.room end, 0, 1 << 32, 0, 0
    from stages cross join json_each(:types) t cross join (select 0 as network union all select 1 where :online)
    left join rooms r on r.type = t.value
    union all
    select m.type, m.network, m.band, m.stage, m.room, m.n + 1, j.priority, j.run_at, j.id
    from merged m cross join seqctl_jobs j on j.id = case m.band when 0 then coalesce(
        (select id from seqctl_jobs indexed by seqctl_jobs_ready
         where state = 'ready' and queue = :queue and type = m.type and requires_network = m.network
           and priority = m.priority and run_at = m.run_at and id > m.id and run_at + 0 <= :now and {not_expired}
         order by id limit 1),
        (select id from seqctl_jobs indexed by seqctl_jobs_ready
         where state = 'ready' and queue = :queue and type = m.type and requires_network = m.network
           and priority = m.priority and run_at > m.run_at and run_at <= :now and {not_expired}
         order by run_at, id limit 1))
    else coalesce(
        (select id from seqctl_jobs indexed by seqctl_jobs_ranked
         where {ranked} and queue = :queue and {band} = +m.band and {stage} = +m.stage and type = m.type
           and requires_network = m.network and priority = m.priority and run_at = m.run_at and id > m.id and {not_expired}
         order by id limit 1),
        (select id from seqctl_jobs indexed by seqctl_jobs_ranked
         where {ranked} and queue = :queue and {band} = +m.band and {stage} = +m.stage and type = m.type
           and requires_network = m.network and priority = m.priority and run_at > m.run_at and run_at <= :now
           and {not_expired}
         order by run_at, id limit 1),
        (select id from seqctl_jobs indexed by seqctl_jobs_ranked
         where {ranked} and queue = :queue and {band} = +m.band and {stage} = +m.stage and type = m.type
           and requires_network = m.network and priority < m.priority and priority > :level and run_at <= :now
           and {not_expired}
         order by priority desc, run_at, id limit 1)) end
    where m.room is null or m.n < abs(m.room)
    order by 7 desc, 8, 9
    limit :count + json_array_length(:partitions) + 2 * json_array_length(:types) * (select count(*) from stages)
),
rooms as materialized (select key || '' as type, value as room from json_each(:rooms)),
stages as materialized (
    select b.value as band, stage from json_each(:bands) b, (select -1 as stage union all select 0 where :strict)
    where exists (select 1 from seqctl_jobs indexed by seqctl_jobs_ranked
                  where {ranked} and queue = :queue and {band} = +b.value and {stage} = stage)
),
seen as materialized (select type, room, priority, run_at, id from merged where n > 0 limit :count),
barrier (priority) as (
    select max(priority) from seen where room < 0
    union all
    select case when count(*) < :batch then max(priority) else 1 << 32 end
    from (select priority from seqctl_jobs indexed by seqctl_jobs_ranked
          where :strict and {ranked} and queue = :queue and {band} = any(:bands) and {stage} between 1 and :now
            and {not_expired} limit :batch)
    union all
    select 0 where :strict and :level < 0 and {any_new}
)
update seqctl_jobs
set state = 'active', claims = claims + 1, started_at = :now, lease_until = :now + :lease, worker_id = :worker,
    progress = null
where id in (
    select id from (
        select id, priority from seen where room is null
        union all
        select id, priority
        from (select *, row_number() over (partition by type order by priority desc, run_at, id) as of_type
              from seen where room > 0)
        where of_type <= room)
    where priority >= (select coalesce(max(priority), :level) from barrier)
      and not exists (select 1 from seqctl_pauses p where p.queue = :queue and (p.until is null or p.until > :now)))
returning cast(id as text), queue, claims, cast(payload as blob), attempts + 1, type, priority, run_at,
          requires_network, order_key, dedupe_key, interruptions, overrides, history
          , created_at, edited_at  -- optional
;
