-- Each type's queue and limits, and moving jobs to that queue.

-- name: declare_type
insert into seqctl.types as t (type, queue, concurrency, rate_max, rate_per_ms, backoff)
values (:type, :queue, :concurrency, :rate_max, :rate_per_ms, :backoff)
on conflict (type) do update set queue = excluded.queue, concurrency = excluded.concurrency,
    former_queue = case when t.queue = excluded.queue then t.former_queue else t.queue end,
    rate_max = excluded.rate_max, rate_per_ms = excluded.rate_per_ms, backoff = excluded.backoff;

-- name: types
select type, queue, concurrency, rate_max, rate_per_ms, starts, backoff from seqctl.types;

-- name: stray_queues
-- Where jobs of these types wait in vain: the default queue, for producers that did not know better, and the
-- queue that a type had before. :homes is [[type, queue]]. The probes find the first job of any key.
select t.type, h.stray from (
    select type, queue, 'default' as stray from {rows :homes type text, queue text} a
    union all
    select type, queue, (select former_queue from seqctl.types t where t.type = b.type)
    from {rows :homes type text, queue text} b
) h join seqctl.types t on t.type = h.type and t.queue = h.queue
where h.stray <> h.queue
  and {unpaused h.stray}
  and (:thorough = 1 and (h.type, h.stray) in (select distinct type, queue from seqctl.jobs where state in ('new', 'parked'))
       or coalesce(
    (select 1 from seqctl.jobs j {using seqctl_jobs_ready} where j.state = 'ready' and j.queue = h.stray and j.type = h.type
     order by requires_network, priority desc, run_at, id limit 1),
    (select 1 from (select j.type from seqctl.jobs j {using seqctl_jobs_new} where j.state = 'new' and j.queue between h.stray and h.stray
                    order by j.queue, j.id limit 2000) n where n.type = h.type limit 1)) = 1);

-- name: key_is_free
-- A job stays where it is while another of its key runs there.
(j.order_key is null or not exists (
    select 1 from seqctl.jobs h {using seqctl_jobs_holder}
    where h.order_key is not null and h.state in ('ready', 'active', 'detached') and h.state || '' <> 'ready'
      and h.queue = j.queue and h.order_key = j.order_key))

-- name: strays
select id, order_key from seqctl.jobs j
where $still_pending and queue || '' = :queue and type || '' = :type
  and id > :after and $key_is_free order by id limit 2000;

-- name: adopt
update seqctl.jobs as j
set queue = :queue, state = case when order_key is null then 'ready' else 'new' end,
    dedupe_key = case when not exists (
        select 1 from seqctl.jobs o where o.queue = :queue and o.dedupe_key = j.dedupe_key and o.state <> 'failed'
    ) then dedupe_key end
where id {in :ids bigint} and $still_pending and queue || '' <> :queue and $unexpired and $key_is_free
returning id;
