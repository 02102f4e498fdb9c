-- Storing jobs.

-- name: home
-- A producer need not know a type's queue: workers record it.
coalesce(cast(:queue as text), (select t.queue from seqctl.types t where t.type = cast(:type as text)), 'default')

-- name: enqueue
-- Takes no lock on an order key, so a long transaction holds up nobody. The hint names the line to claim from.
insert into seqctl.jobs (queue, type, state, priority, requires_network, run_at, created_at, expires_at,
                         order_key, dedupe_key, overrides, payload)
select (select $home), cast(:type as text), $state, cast(:priority as integer), cast(:requires_network as integer),
       {now} + cast(:delay as bigint), {now}, {now} + cast(:ttl as bigint),
       $order_key, cast(:dedupe_key as text), cast(:overrides as text), line
from $input l where true
$on_conflict
returning cast(id as text), queue, {notify 'seqctl_jobs', $hint};

-- name: state
'ready'
-- name: order_key
null
-- name: input
{lines :payloads}
-- name: on_conflict
-- name: hint
cast(:hint as text) || $home

-- name: keyed_input
{rows :payloads state text, order_key text, line text}

-- name: skip_duplicate
on conflict (queue, dedupe_key) where dedupe_key is not null and state <> 'failed' do nothing

-- name: find_duplicate
select cast(id as text), case when $still_pending and expires_at <= {now} then 1 else 0 end
from seqctl.jobs where queue = $home and dedupe_key = cast(:dedupe_key as text) and state <> 'failed';

-- name: free_dedupe_key
-- From a job that has expired, and that no worker has deleted yet. It will never run, so it stands in for nothing.
update seqctl.jobs set dedupe_key = null
where id = cast(:id as bigint) and $still_pending and expires_at <= {now}
returning id;
