-- Order keys.
-- Every change to a keyed job is: lock_keys, the change, then demote and elect. :keys is [[queue, key]].

-- name: key_rows
{rows :keys queue text, key text}

-- name: first_in_line
-- BETWEEN keeps order_key in the sort, which only seqctl_jobs_line can then provide.
(select w.id from seqctl.jobs w {using seqctl_jobs_line}
 where w.state in ('new', 'parked') and w.queue = k.queue and w.order_key between k.key and k.key and $unexpired
 order by w.order_key, w.id limit 1)

-- name: holder
(select h.id from seqctl.jobs h {using seqctl_jobs_holder}
 where h.order_key is not null and h.state in ('ready', 'active', 'detached') and h.queue = k.queue and h.order_key = k.key)

-- name: admit
-- Checks the queue: a job adopted since the survey would be parked where nobody elects it.
update seqctl.jobs set state = 'parked'
where id {in :ids bigint} and state || '' = 'new' and queue || '' = :queue and $unexpired;

-- name: demote
-- An older job has turned up. The state is checked again under the row lock, so a claim that got there first wins.
update seqctl.jobs set state = 'parked'
where id {among select $holder from $key_rows k where $holder > $first_in_line} and state || '' = 'ready' and $unexpired;

-- name: elect
update seqctl.jobs set state = 'ready'
where id {among select $first_in_line from $key_rows k where $holder is null}
returning queue, type, requires_network, priority, run_at, id;

-- name: wake
select {notify 'seqctl_jobs', ''};
