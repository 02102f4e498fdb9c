-- The last column that these return stands where Postgres's statements send a notification.
--
-- Each must begin with the word INSERT. Python's sqlite3 opens the caller's transaction only for such a statement, and
-- would commit one that begins with WITH at once.

-- name: enqueue_plain
insert into seqctl_jobs (queue, type, priority, requires_network, run_at, created_at, state, payload)
values (coalesce(
            (select queue from seqctl_types where type = :type and app = :app),  -- optional
            :queue, ''),
        :type, :priority, :requires_network, :now + :delay, :now, 'ready', :payload)
returning cast(id as text), queue, 0;

-- name: enqueue_one
insert into seqctl_jobs (queue, unrouted_app, type, priority, requires_network, run_at, created_at, expires_at, overrides,
                         state, order_key, dedupe_key, payload)
with route as materialized (select {queue_of_job} as queue)
select coalesce(queue, 'default'), case when queue is null then :app end,
       :type, :priority, :requires_network, :now + :delay, :now, :now + :ttl, :overrides,
       :state, :order_key, :dedupe_key, :payload
from route where queue is not ''
on conflict (queue, type, dedupe_key) where dedupe_key is not null and state <> 'failed' do nothing  -- optional
returning cast(id as text), queue, 0;

-- name: enqueue_many
-- :payloads is a JSON array of strings. The keys are numbered first, so that SQLite can index them for the join.
insert into seqctl_jobs (queue, unrouted_app, type, priority, requires_network, run_at, created_at, expires_at, overrides,
                         state, order_key, payload)
with route as materialized (select {queue_of_job} as queue),
     keys as materialized (
    select key + 0 as position, json_extract(value, '$.state') as state, json_extract(value, '$.order_key') as order_key
    from json_each(:keys)
)
select coalesce(route.queue, 'default'), case when route.queue is null then :app end,
       :type, :priority, :requires_network, :now + :delay, :now, :now + :ttl, :overrides,
       coalesce(keys.state, 'ready'), keys.order_key, payloads.value
from route cross join json_each(:payloads) payloads left join keys on keys.position = payloads.key + 0
where route.queue is not ''
returning cast(id as text), queue, 0;

-- name: give_up_dedupe_key
-- Empty: the handler's transaction may have the one write lock, so free_dedupe_key runs in that instead.
