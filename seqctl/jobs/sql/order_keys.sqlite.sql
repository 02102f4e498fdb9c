-- name: lock_keys
-- Empty: SQLite has one writer at a time.

-- name: key_rows
(select json_extract(value, '$.queue') as queue, json_extract(value, '$.key') as key from json_each(:keys)) k

-- name: holder_of_key
(select h.id from seqctl_jobs h indexed by seqctl_jobs_holder
 where h.order_key is not null and (h.state in ('ready', 'active', 'detached') or h.overrun_at is not null)
   and h.queue = k.queue and h.order_key = k.key)

-- name: first_waiting_for_key
(select w.id from seqctl_jobs w indexed by seqctl_jobs_waiting_for_key
 where w.state in ('new', 'parked') and w.queue = k.queue and w.order_key = k.key
   and (w.expires_at is null or w.expires_at > :now)
 order by w.id limit 1)

-- name: new_keyed_jobs
select id, order_key from seqctl_jobs indexed by seqctl_jobs_new
where state = 'new' and queue = :queue and (expires_at is null or expires_at > :now)
order by id limit :limit;

-- name: demote
update seqctl_jobs set state = 'parked'
where id in (select {holder_of_key} from {key_rows} where {holder_of_key} > {first_waiting_for_key})
  and state || '' = 'ready' and (expires_at is null or expires_at > :now);

-- name: elect
update seqctl_jobs set state = 'ready'
where id in (select {first_waiting_for_key} from {key_rows} where {holder_of_key} is null)
returning queue, type, requires_network, priority, run_at, id;
