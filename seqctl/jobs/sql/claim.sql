-- Taking due jobs, by priority and then by age.
--
-- A claim has a level: the lowest priority that it takes. At that level it reads the partitions that the planner names,
-- from their cursors, in the index seqctl_jobs_ready. Above it, it looks for itself, so no urgent job depends on what the
-- worker remembers. For that, the index seqctl_jobs_ranked has the jobs with a priority other than 0, by band and stage.

-- name: ranked
priority <> 0 and state in ('new', 'ready')

-- name: band
(case when priority > 0 then 1 else -1 end)

-- name: stage
-- -1 for a job that may be claimed. 0 for one with an order key that no worker has admitted. Otherwise the job is asleep:
-- it has a delay, and this is when that ends. Whatever postpones a job thereby puts it to sleep, out of the claims' way.
(case when state = 'new' then 0 when run_at > coalesce(woken_at, created_at) then run_at else -1 end)

-- name: not_expired
(expires_at is null or expires_at > :now)

-- name: any_new
1 = (select 1 from seqctl.jobs
     where state = 'new' and queue between :queue and :queue and (expires_at is null or expires_at > :now)
     order by queue, id limit 1)

-- name: claim
-- The usual case: up to :count jobs from one partition of priority 0, and none if the queue has a more urgent job.
-- The rows are named by an array, because on stale statistics a join could run the locking scan again and take more.
-- Each column costs SQLite about 2% of a drain, so those that only an idempotency key needs are left out unless the
-- worker has an HTTP handler.
update seqctl.jobs
set state = 'active', claims = claims + 1, started_at = :now, lease_until = :now + :lease, worker_id = :worker,
    progress = null
where ctid = any(array(
    select ctid from seqctl.jobs
    where state = 'ready' and queue = :queue and type = :type and requires_network = :network and priority = 0
      and (run_at, id) >= (:run_at, :id) and run_at <= :now and (expires_at is null or expires_at > :now)
      and not exists (select 1 from seqctl.pauses p where p.queue = :queue and (p.until is null or p.until > :now))
      and not exists (
          select from seqctl.jobs
          where priority <> 0 and state in ('new', 'ready') and queue = :queue and (case when priority > 0 then 1 else -1 end) = 1
            and (case when state = 'new' then 0 when run_at > coalesce(woken_at, created_at) then run_at else -1 end) <= :now)
    order by run_at, id limit :count
    for update skip locked))
returning id::text, queue, claims, convert_to(payload, 'UTF8'), attempts + 1, type, priority, run_at,
          requires_network, order_key, dedupe_key, interruptions, overrides, history
          , created_at, edited_at  -- optional
;

-- name: claim_partitions
-- The same for several :partitions of priority 0 that have no limits. It is the part of `claim_merged` that those need:
-- Postgres takes so long to set up the rest that a drain at concurrency 3 would be a quarter slower.
with seen as materialized (
    select r.depth, j.*
    from (select *, coalesce((:depths::jsonb ->> type)::bigint, :depth) as depth
          from jsonb_to_recordset(:partitions::jsonb) as p (type text, network integer, run_at bigint, id bigint) offset 0) r,
         lateral (select ctid as address, claims, run_at, id,
                         row_number() over (order by run_at, id rows unbounded preceding) as n
                  from seqctl.jobs
                  where state = 'ready' and queue = :queue and type = r.type and requires_network = r.network
                    and priority = 0 and (run_at, id) >= (r.run_at, r.id) and run_at <= :now and {not_expired}
                  order by run_at, id limit r.depth) j
    where not exists (select 1 from seqctl.pauses p where p.queue = :queue and (p.until is null or p.until > :now))
      and not exists (select from seqctl.jobs where {ranked} and queue = :queue and {band} = 1 and {stage} <= :now)
)
update seqctl.jobs
set state = 'active', claims = claims + 1, started_at = :now, lease_until = :now + :lease, worker_id = :worker,
    progress = null
where ctid = any(array(
    select address from (
        select address, claims from seen
        where ((run_at, id) <= (select run_at, id from seen where n = depth order by run_at, id limit 1)) is not false
        order by run_at, id offset 0) c
    where exists (select from seqctl.jobs k where k.ctid = c.address and k.state || '' = 'ready' and k.claims = c.claims
                  for update skip locked)
    limit :count))
returning id::text, queue, claims, convert_to(payload, 'UTF8'), attempts + 1, type, priority, run_at,
          requires_network, order_key, dedupe_key, interruptions, overrides, history
          , created_at, edited_at  -- optional
;

-- name: claim_sweep
-- The most urgent jobs of the types in :partitions that nobody has locked, asleep or not. It is slow, because it reads
-- past delayed jobs and locks more than it takes, so it is used only when other claims get nothing: see jobs/planner.py.
update seqctl.jobs
set state = 'active', claims = claims + 1, started_at = :now, lease_until = :now + :lease, worker_id = :worker,
    progress = null
where ctid = any(array(
    select address from (
        select j.*, r.type, row_number() over (partition by r.type order by priority desc, run_at, id) as of_type
        from jsonb_to_recordset(:partitions::jsonb) as r (type text, network integer),
             lateral (select ctid as address, priority, run_at, id from seqctl.jobs
                      where state = 'ready' and queue = :queue and type = r.type and requires_network = r.network
                        and run_at <= :now and {not_expired}
                      order by priority desc, run_at, id limit :count for update skip locked) j
        where not exists (select 1 from seqctl.pauses p where p.queue = :queue and (p.until is null or p.until > :now))
          and ({any_new}) is not true) c
    where of_type <= coalesce((:rooms::jsonb ->> type)::bigint, of_type)
    order by priority desc, run_at, id limit :count))
returning id::text, queue, claims, convert_to(payload, 'UTF8'), attempts + 1, type, priority, run_at,
          requires_network, order_key, dedupe_key, interruptions, overrides, history
          , created_at, edited_at  -- optional
;

-- name: claim_merged
-- Every other case. Its ranges are :partitions, and each of :types in :bands above :level. It finds the head of each, and
-- reads on in the first :breadth of them, for :depth jobs or what :depths says (see jobs/depths.py). It takes those jobs
-- in order, up to the `barrier`: where it stopped reading, or a job that needs another step first. That is to have its
-- type's limits locked, or with :strict, to be woken or admitted.
--
-- :rooms is type -> how many more may start, or -1 if its limits are not locked. Rows are locked only after the sort, and
-- compared again under the lock, in case the job has just changed hands. OFFSET 0 keeps a subquery as it is written.
with heads as materialized (
    select *, coalesce((:depths::jsonb ->> type)::bigint, :depth) as depth,
           row_number() over (order by priority desc, run_at, id) as place
    from (
        select r.type, r.network, 0 as band, -1 as stage, j.*
        from jsonb_to_recordset(:partitions::jsonb) as r (type text, network integer, priority bigint, run_at bigint, id bigint),
             lateral (select r.priority, r.run_at, r.id where :reads_all = 1  -- the cursor will do for the head
                      union all
                      (select priority, run_at, id from seqctl.jobs
                       where :reads_all = 0 and state = 'ready' and queue = :queue and type = r.type
                         and requires_network = r.network and priority = r.priority and (run_at, id) >= (r.run_at, r.id)
                         and run_at <= :now and {not_expired}
                       order by run_at, id limit 1)) j
        union all
        select r.*, j.*
        from (values (1, -1), (1, 0), (-1, -1), (-1, 0)) as b (band, stage),
             lateral (select type, network, b.band, b.stage
                      from jsonb_array_elements_text(:types::text::jsonb) type, generate_series(0, :online::integer) network
                      where b.band = any(:bands) and (b.stage = -1 or :strict = 1)
                        and exists (select from seqctl.jobs
                                    where {ranked} and queue = :queue and {band} = b.band and {stage} = b.stage)
                      offset 0) r,
             lateral (select priority, run_at, id from seqctl.jobs
                      where {ranked} and queue = :queue and {band} = r.band and {stage} = r.stage and type = r.type
                        and requires_network = r.network and priority > :level::bigint and run_at <= :now and {not_expired}
                      order by priority desc, run_at, id limit 1) j
    ) h, lateral (select (:rooms::jsonb ->> h.type)::bigint as room) limits
    where room is distinct from 0
),
seen as materialized (
    select h.type, h.room, h.depth, j.*
    from (select * from heads where place <= :breadth and stage = -1 and (room is null or room > 0)) h,
         lateral (select *, row_number() over (rows unbounded preceding) as n from (
             (select ctid as address, claims, priority, run_at, id from seqctl.jobs
              where h.band = 0 and state = 'ready' and queue = :queue and type = h.type and requires_network = h.network
                and priority = h.priority and (run_at, id) >= (h.run_at, h.id) and run_at <= :now and {not_expired}
              order by run_at, id limit least(h.depth, h.room))
             union all
             (select ctid, claims, priority, run_at, id from seqctl.jobs
              where h.band <> 0 and {ranked} and queue = :queue and {band} = h.band and {stage} = -1 and type = h.type
                and requires_network = h.network and priority <= h.priority and priority > :level::bigint
                and run_at <= :now and {not_expired}
              order by priority desc, run_at, id limit least(h.depth, h.room))) front) j
),
barrier as (
    select -priority::bigint, run_at, id from heads where place > :breadth or stage = 0 or room < 0
    union all
    select -priority::bigint, run_at, id from seen where n = depth and (room is null or room > depth)
    union all
    select case when count(*) < :batch then -max(priority)::bigint else -2147483648 end, :now + 1, 0
    from (values (1), (-1)) as b (band),
         lateral (select priority from seqctl.jobs
                  where :strict = 1 and b.band = any(:bands) and {ranked} and queue = :queue and {band} = b.band
                    and {stage} between 1 and :now and {not_expired} limit :batch) asleep
    union all
    select 0, :now + 1, 0 where :strict = 1 and :level::bigint < 0 and {any_new}
    order by 1, 2, 3 limit 1
)
update seqctl.jobs
set state = 'active', claims = claims + 1, started_at = :now, lease_until = :now + :lease, worker_id = :worker,
    progress = null
where ctid = any(array(
    select address from (
        select * from (
            select address, claims, priority, run_at, id from seen where room is null
            union all
            select address, claims, priority, run_at, id
            from (select *, row_number() over (partition by type order by priority desc, run_at, id) as of_type
                  from seen where room > 0) limited
            where of_type <= room
        ) allowed
        where ((-priority::bigint, run_at, id) <= (select * from barrier)) is not false
        order by priority desc, run_at, id offset 0) c
    where not exists (select 1 from seqctl.pauses p where p.queue = :queue and (p.until is null or p.until > :now))
      and exists (select from seqctl.jobs k where k.ctid = c.address and k.state || '' = 'ready' and k.claims = c.claims
                  for update skip locked)
    limit :count))
returning id::text, queue, claims, convert_to(payload, 'UTF8'), attempts + 1, type, priority, run_at,
          requires_network, order_key, dedupe_key, interruptions, overrides, history
          , created_at, edited_at  -- optional
;
