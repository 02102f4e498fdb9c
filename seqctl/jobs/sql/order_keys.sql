-- Order keys. At most one job of a key is ready, active or detached: the key's holder. The others are `new`, until
-- a worker has seen them, and then `parked`. A change to keyed jobs runs as one transaction: lock_keys, the change,
-- demote, elect. :keys is a JSON array of {queue, key}.
--
-- Two idioms steer the planner here and in the other files. `state || ''` keeps a condition from matching a partial
-- index. `BETWEEN x AND x` keeps a column in the sort, so that only the intended index can provide the order.
--
-- Expired jobs are left alone until maintenance deletes them, because a caller's open transaction may have locked
-- one to take its dedupe key.

-- name: lock_keys
-- A statement of its own, so that the next one's snapshot sees what the lock's previous owner did. Keys share 64
-- locks, which bounds the lock table, and they are taken in order, which rules out deadlock.
select count(pg_advisory_xact_lock(1936028003, bucket))
from unnest(array(select distinct hashtext(queue || key) & 63
                  from jsonb_to_recordset(:keys::jsonb) as k (queue text, key text) order by 1)) bucket;

-- name: key_rows
jsonb_to_recordset(:keys::jsonb) as k (queue text, key text)

-- name: holder_of_key
-- A failed job keeps its key while the code of its last attempt runs on: see overruns.sql.
(select h.id from seqctl.jobs h
 where h.order_key is not null and (h.state in ('ready', 'active', 'detached') or h.overrun_at is not null)
   and h.queue = k.queue and h.order_key = k.key)

-- name: first_waiting_for_key
(select w.id from seqctl.jobs w
 where w.state in ('new', 'parked') and w.queue = k.queue and w.order_key between k.key and k.key
   and (w.expires_at is null or w.expires_at > :now)
 order by w.order_key, w.id limit 1)

-- name: new_keyed_jobs
select id, order_key from seqctl.jobs
where state = 'new' and queue between :queue and :queue and (expires_at is null or expires_at > :now)
order by queue, id limit :limit;

-- name: park
-- Checks the queue, because a job that has been routed elsewhere since it was seen would be parked where no
-- election follows.
update seqctl.jobs set state = 'parked'
where id = any(:ids) and state || '' = 'new' and queue || '' = :queue and (expires_at is null or expires_at > :now);

-- name: demote
-- Parks a holder that has not started, if an older job of its key has turned up. The state is checked again under
-- the row lock, so a claim that got there first wins.
update seqctl.jobs set state = 'parked'
where id = any(array(select {holder_of_key} from {key_rows} where {holder_of_key} > {first_waiting_for_key}))
  and state || '' = 'ready' and (expires_at is null or expires_at > :now);

-- name: elect
-- Makes the oldest waiting job the holder of each key that has none.
update seqctl.jobs set state = 'ready'
where id = any(array(select {first_waiting_for_key} from {key_rows} where {holder_of_key} is null))
returning queue, type, requires_network, priority, run_at, id;

-- name: first_of_key
select coalesce({holder_of_key}, {first_waiting_for_key}) from {key_rows};

-- name: next_waiting_key
-- The order key of :queue that follows `previous.key` and has a waiting job.
(select w.order_key from seqctl.jobs w
 where w.state in ('new', 'parked') and w.queue between :queue and :queue and w.order_key > previous.key
 order by w.queue, w.order_key limit 1)

-- name: waiting_keys
-- The next :limit keys that have waiting jobs, by one index probe each. With a key comes its first job if that is parked
-- although the key has no holder, which happens when a holder is deleted by hand.
with recursive waiting (key, number) as (
    select {next_waiting_key}, 1 from (select cast(:after as text) as key) previous
    union all
    select {next_waiting_key}, number + 1 from waiting previous where key is not null and number < :limit
)
select k.key, case when {holder_of_key} is null
                   then (select id from seqctl.jobs where id = {first_waiting_for_key} and state || '' = 'parked') end
from (select cast(:queue as text) as queue, key, number from waiting where key is not null) k order by k.number;
