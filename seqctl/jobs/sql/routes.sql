-- Each type's queue, limits and retry policy, and moving pending jobs to their type's queue.

-- name: declare_type
insert into seqctl.types as t (type, queue, concurrency, rate_max, rate_per_ms, backoff)
values (:type, :queue, :concurrency, :rate_max, :rate_per_ms, :backoff)
on conflict (type) do update set queue = excluded.queue, concurrency = excluded.concurrency,
    former_queue = case when t.queue = excluded.queue then t.former_queue else t.queue end,
    rate_max = excluded.rate_max, rate_per_ms = excluded.rate_per_ms, backoff = excluded.backoff;

-- name: types
select type, queue, concurrency, rate_max, rate_per_ms, backoff from seqctl.types;

-- name: limits
select concurrency, rate_max, rate_per_ms, starts from seqctl.types where type = :type;

-- name: unrouted
-- Where jobs of these types wait although no worker looks there: the default queue, for producers that did not know
-- better, and the queue that the type had before. Two index probes find a ready or a new job. :thorough adds a scan
-- for those parked behind an order key.
select t.type, t.queue, t.wrong_queue
from (select type, queue, 'default' as wrong_queue from seqctl.types where type = any(:types)
      union all
      select type, queue, former_queue from seqctl.types where type = any(:types)) t
where t.wrong_queue <> t.queue
  and not exists (select 1 from seqctl.pauses p where p.queue = t.wrong_queue and (p.until is null or p.until > :now))
  and (:thorough = 1 and (t.type, t.wrong_queue) in (select distinct type, queue from seqctl.jobs where state in ('new', 'parked'))
       or 1 = coalesce(
           (select 1 from seqctl.jobs j where j.state = 'ready' and j.queue = t.wrong_queue and j.type = t.type
            order by requires_network, priority desc, run_at, id limit 1),
           (select 1 from (select j.type from seqctl.jobs j
                           where j.state = 'new' and j.queue between t.wrong_queue and t.wrong_queue
                           order by j.queue, j.id limit 2000) new_jobs
            where new_jobs.type = t.type limit 1)));

-- name: key_is_idle
-- A job stays in its queue while another job of its order key runs there.
(j.order_key is null or not exists (
    select 1 from seqctl.jobs h
    where h.order_key is not null and h.state in ('ready', 'active', 'detached') and h.state || '' <> 'ready'
      and h.queue = j.queue and h.order_key = j.order_key))

-- name: dedupe_key_is_taken
-- Whether a pending or active job has the dedupe key of the job j: in :queue, or if that is null, in j's own.
(j.dedupe_key is not null and exists (
    select 1 from seqctl.jobs o
    where o.queue = coalesce(cast(:queue as text), j.queue) and o.type = j.type and o.dedupe_key = j.dedupe_key
      and o.state <> 'failed'))

-- name: unrouted_jobs
select id, order_key from seqctl.jobs j
where state || '' in ('new', 'parked', 'ready') and queue || '' = :queue and type || '' = :type
  and id > :after and {key_is_idle}
order by id limit 2000;

-- name: route
update seqctl.jobs as j
set queue = :queue, claims = claims + 1, state = case when order_key is null then 'ready' else 'new' end,
    dedupe_key = case when not {dedupe_key_is_taken} then dedupe_key end
where id = any(:ids) and state || '' in ('new', 'parked', 'ready') and queue || '' <> :queue
  and (expires_at is null or expires_at > :now) and {key_is_idle}
returning id;
