-- Moving jobs to another queue. See jobs/moving.py.

-- name: unrouted_types
-- Which of these types have a job whose producer, of one of these apps, could not tell its queue. :types is a JSON
-- array of {type, app}. Nothing leaves a paused queue by itself.
select t.type, t.app from {type_rows}
where not exists (select 1 from seqctl.pauses p where p.queue = 'default' and (p.until is null or p.until > :now))
  and 1 = (select 1 from seqctl.jobs j
           where j.unrouted_app is not null and j.state in ('new', 'parked', 'ready')
             and j.type = t.type and j.unrouted_app = t.app
           order by j.id limit 1);

-- name: type_rows
jsonb_to_recordset(:types::jsonb) as t (type text, app text)

-- name: unrouted_jobs
select id from seqctl.jobs
where unrouted_app is not null and state in ('new', 'parked', 'ready')
  and type between :type and :type and unrouted_app between :app and :app and id > cast(:after as bigint)
order by type, unrouted_app, id limit :limit;

-- name: pending_of_keys
-- The pending jobs of these order keys.
select k.key, j.type, j.id from {key_rows} cross join lateral (
    select type, id from seqctl.jobs
    where state in ('new', 'parked') and queue = k.queue and order_key = k.key
    union all
    select type, id from seqctl.jobs where id = {holder_of_key} and state || '' = 'ready'
    offset 0) j;

-- name: behind_in_other_queue
-- Those of these new jobs whose order key has an older or a running job in :queue.
select j.id from seqctl.jobs j
where j.id = any(:ids) and j.type || '' = any(:types)
  and exists (select 1 from (select cast(:queue as text) as queue, j.order_key as key) k
              where {first_waiting_for_key} < j.id
                 or exists (select 1 from seqctl.jobs o where o.id = {holder_of_key} and (o.id < j.id or o.state || '' <> 'ready')))
order by j.id;

-- name: lock_holders
-- Claims take no lock on a key. So its holder is locked here, and the next statement sees whether it has started.
select id from seqctl.jobs where id = any(array(select {holder_of_key} from {key_rows})) for update;

-- name: dedupe_key_is_taken
-- Whether a pending or active job has the dedupe key of the job j: in :queue, or if that is null, in j's own.
(j.dedupe_key is not null and exists (
    select 1 from seqctl.jobs o
    where o.queue = coalesce(cast(:queue as text), j.queue) and o.type = j.type and o.dedupe_key = j.dedupe_key
      and o.state <> 'failed'))

-- name: move
-- A pending job stays while a job of its order key runs. It moves without its dedupe key if that is taken in :queue.
-- The OFFSET keeps Postgres from reading the holders of all keys into a hash table.
update seqctl.jobs as j
set queue = :queue, claims = claims + 1, unrouted_app = null,
    state = case when state = 'failed' or order_key is null then state else 'parked' end,
    dedupe_key = case when state = 'failed' or not {dedupe_key_is_taken} then dedupe_key end
where id = any(:ids) and queue || '' = :source and state || '' in ('new', 'parked', 'ready', 'failed')
  and overrun_at is null
  and (state || '' = 'failed' or (expires_at is null or expires_at > :now) and (j.order_key is null or not exists (
      select 1 from seqctl.jobs h
      where h.order_key is not null and (h.state in ('ready', 'active', 'detached') or h.overrun_at is not null)
        and h.state || '' <> 'ready' and h.queue = j.queue and h.order_key = j.order_key limit 1 offset 0)))
returning id;
