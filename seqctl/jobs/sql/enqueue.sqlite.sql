-- The last column that these return stands where Postgres's statements send a notification.

-- name: enqueue_plain
insert into seqctl_jobs (queue, type, priority, requires_network, run_at, created_at, state, payload)
values (:queue, :type, :priority, :requires_network, :now + :delay, :now, 'ready', :payload)
returning cast(id as text), queue, 0;

-- name: enqueue_one
insert into seqctl_jobs (queue, type, priority, requires_network, run_at, created_at, expires_at, overrides,
                         state, order_key, dedupe_key, payload)
values (coalesce(:queue, (select queue from seqctl_types where type = :type), 'default'),
        :type, :priority, :requires_network, :now + :delay, :now, :now + :ttl, :overrides,
        :state, :order_key, :dedupe_key, :payload)
on conflict (queue, type, dedupe_key) where dedupe_key is not null and state <> 'failed' do nothing  -- optional
returning cast(id as text), queue, 0;

-- name: enqueue_many
-- :payloads is a JSON array of strings. The keys are numbered first, so that SQLite can index them for the join.
with keys as materialized (
    select key + 0 as position, json_extract(value, '$.state') as state, json_extract(value, '$.order_key') as order_key
    from json_each(:keys)
)
insert into seqctl_jobs (queue, type, priority, requires_network, run_at, created_at, expires_at, overrides,
                         state, order_key, payload)
select (select coalesce(:queue, (select queue from seqctl_types where type = :type), 'default')),
       :type, :priority, :requires_network, :now + :delay, :now, :now + :ttl, :overrides,
       coalesce(keys.state, 'ready'), keys.order_key, payloads.value
from json_each(:payloads) payloads left join keys on keys.position = payloads.key + 0
returning cast(id as text), queue, 0;

-- name: give_up_dedupe_key
-- Empty: the handler's transaction may have the one write lock, so free_dedupe_key runs in that instead.
