-- A condition written as state || '' is one that must not steer the planner to a partial index.

-- ---------------------------------------------------------------- Enqueue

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
select cast(id as text), case when state || '' in ('new', 'parked', 'ready') and expires_at <= {now} then 1 else 0 end
from seqctl.jobs where queue = $home and dedupe_key = cast(:dedupe_key as text) and state <> 'failed';

-- name: free_dedupe_key
-- From a job that has expired, and that no worker has deleted yet. It will never run, so it stands in for nothing.
update seqctl.jobs set dedupe_key = null
where id = cast(:id as bigint) and state || '' in ('new', 'parked', 'ready') and expires_at <= {now}
returning id;

-- ---------------------------------------------------------------- Claim

-- name: lane
j.state = 'ready' and j.queue = h.queue and j.type = h.type and j.requires_network = h.network

-- name: survey
-- The first job of each line: one probe of seqctl_jobs_ready for each priority in use, from the top.
with recursive heads (queue, type, network, id, due) as (
    select queue, type, network,
           (select id from seqctl.jobs j {using seqctl_jobs_ready} where $lane
            order by priority desc, run_at, id limit 1), 0
    from {rows :lanes queue text, type text, network integer} h
    union all
    select h.queue, h.type, h.network,
           (select j.id from seqctl.jobs j {using seqctl_jobs_ready} where $lane and j.priority < $head_priority
            order by j.priority desc, j.run_at, j.id limit 1),
           h.due + (select case when f.run_at <= {now} then 1 else 0 end from seqctl.jobs f where f.id = h.id)
    from heads h where h.id is not null and h.due < 32
)
select queue, type, network, $head_priority, (select f.run_at from seqctl.jobs f where f.id = h.id), id
from heads h where id is not null;

-- name: head_priority
(select f.priority from seqctl.jobs f where f.id = h.id)

-- name: surroundings
-- What else a worker must know, as (what, queue or type, detail).
select 'now', cast({now} as text), null
union all
select 'paused', queue, null from seqctl.pauses where until is null or until > {now}
union all
select 'limited', type, cast(concurrency as text) from seqctl.types where concurrency is not null or rate_max is not null;

-- name: inbox
select order_key from seqctl.jobs {using seqctl_jobs_new} where state = 'new' and queue = :queue order by queue, id limit :size;

-- name: in_line
state = 'ready' and queue = :queue and type = :type_$i and requires_network = :network_$i and priority = :priority_$i
and (run_at, id) >= (:run_at_$i, :id_$i) and run_at <= {now} and (expires_at is null or expires_at > {now})

-- name: claim
-- $lines is a UNION ALL of lines of one priority, each already in order, which the database merges without reading more
-- than it takes. Rows are named by an array, so that stale statistics cannot make it take more than :count.
update seqctl.jobs
set state = 'active', claims = claims + 1, lease_until = {now} + :lease, worker = :worker, progress = null
where {rowid} {among
    select place from ($lines order by run_at, id limit :count) picked
    where not exists (select 1 from seqctl.pauses p where p.queue = :queue and (p.until is null or p.until > {now}))}
returning cast(id as text), queue, claims, {bytes payload}, attempts + 1, type, priority, run_at,
          requires_network, order_key, interruptions, overrides, history;

-- name: capped_line
select * from (
    select {rowid} as place, run_at, id from seqctl.jobs {using seqctl_jobs_ready} where $in_line
    order by run_at, id limit :room_$i {for_update skip locked}
) line

-- name: lock_limits
-- A worker that finds a type's row locked comes back in a moment, and meanwhile claims other types.
select type, concurrency, rate_max, rate_per_ms, starts from seqctl.types
where type {in :types text} {for_update skip locked};

-- name: count_active
-- In a statement after the lock, so that it sees the claims of whoever held it.
select {now}, t.type, (select count(*) from seqctl.jobs j {using seqctl_jobs_active}
                       where j.state = 'active' and j.type = t.type and t.counted = 1)
from {rows :types type text, counted integer} t;

-- name: record_starts
update seqctl.types set starts = :starts where type = :type;

-- ---------------------------------------------------------------- Settle

-- name: complete
delete from seqctl.jobs where {fenced claims} returning cast(id as text);

-- name: settle
-- :batch is id -> [token, state, attempts used, delay, error, history before, history after, external id,
-- interruptions]. Raising claims makes a second settle, or a late one, match nothing.
update seqctl.jobs
set state = {field 1 text}, claims = abs(claims) + 1, lease_until = null,
    attempts = attempts + {field 2 integer},
    run_at = coalesce({now} + {field 3 bigint}, run_at),
    failed_at = case when {field 1 text} = 'failed' then {now} end,
    last_error = coalesce({field 4 text}, last_error),
    history = coalesce({field 5 text} || cast({now} as text) || {field 6 text}, history),
    external_id = {field 7 text},
    interruptions = {field 8 integer}
{batch} and claims = {field 0 bigint}
returning cast(id as text);

-- name: renew
-- It skips a row that is being settled, so it can never deadlock with its own worker.
update seqctl.jobs set lease_until = {now} + :lease
where {rowid} {among select {rowid} from seqctl.jobs where {fenced claims} {for_update skip locked}};

-- name: still_held
select cast(id as text) from seqctl.jobs where {fenced claims};

-- name: save_progress
-- Skips locked rows for the same reason.
update seqctl.jobs set progress = {field 0 float}
{batch} and id + 0 {among select id from seqctl.jobs where {fenced claims} {for_update skip locked}};

-- name: note_detached
update seqctl.jobs set external_id = :external_id where id = :id and claims = :token;

-- ---------------------------------------------------------------- Order keys
-- Every change to a keyed job is: lock_keys, the change, then demote and elect. :keys is [[queue, key]].

-- name: key_rows
{rows :keys queue text, key text}

-- name: first_in_line
-- BETWEEN keeps order_key in the sort, which only seqctl_jobs_line can then provide.
(select w.id from seqctl.jobs w {using seqctl_jobs_line}
 where w.state in ('new', 'parked') and w.queue = k.queue and w.order_key between k.key and k.key
 order by w.order_key, w.id limit 1)

-- name: holder
(select h.id from seqctl.jobs h {using seqctl_jobs_holder}
 where h.order_key is not null and h.state in ('ready', 'active', 'detached') and h.queue = k.queue and h.order_key = k.key)

-- name: admit
update seqctl.jobs set state = 'parked'
where id {among
    select id from (select id, order_key from seqctl.jobs {using seqctl_jobs_new}
                    where state = 'new' and queue = :queue order by queue, id limit :size) oldest
    where order_key {in :admitted text}}
  and state || '' = 'new';

-- name: demote
-- An older job has turned up. The state is checked again under the row lock, so a claim that got there first wins.
update seqctl.jobs set state = 'parked'
where id {among select $holder from $key_rows k where $holder > $first_in_line} and state || '' = 'ready';

-- name: elect
update seqctl.jobs set state = 'ready'
where id {among select $first_in_line from $key_rows k where $holder is null}
returning queue, type, requires_network, priority, run_at, id;

-- name: wake
select {notify 'seqctl_jobs', ''};

-- ---------------------------------------------------------------- Upkeep

-- name: record
id, cast(id as text) as shown, queue, {bytes payload}, last_error, created_at, failed_at, type, state, attempts, run_at,
priority, requires_network, order_key, dedupe_key, external_id, expires_at, progress, overrides, history,
worker, lease_until, interruptions, claims

-- name: pending
state in ('new', 'parked', 'ready')

-- name: lost
-- The last column: its worker had said that it was shutting down, so the job is not to blame.
select $record, coalesce((select w.draining from seqctl.workers w where w.id = j.worker), 0)
from seqctl.jobs j {using seqctl_jobs_active}
where state = 'active' and lease_until <= {now} and queue {in :queues text} limit 500;

-- name: take_over
-- Checks the lease again under the row lock: its worker may have renewed since we looked. The new token is
-- negative, which no worker's ever is, and the settle that follows in this transaction makes it positive.
update seqctl.jobs set claims = -claims where {fenced claims} and lease_until <= {now};

-- name: overdue
select id, queue, order_key from seqctl.jobs {using seqctl_jobs_expiry}
where expires_at is not null and $pending and expires_at <= {now} and queue || '' {in :queues text}
order by expires_at limit 500;

-- name: expire
-- Skips a row that a caller's open transaction has locked with free_dedupe_key.
delete from seqctl.jobs
where id {among
    select id from seqctl.jobs
    where id {in :ids bigint} and state || '' in ('new', 'parked', 'ready') and expires_at <= {now} {for_update skip locked}}
returning $record;

-- name: past_retention report
select id from (
    select id, failed_at, row_number() over (order by failed_at desc, id desc) as place
    from seqctl.jobs where state = 'failed' and queue = :queue
) f
where place > cast(:max_failed as bigint) or failed_at <= {now} - cast(:ttl as bigint) limit 20000;

-- name: has_work
-- Beyond what is ready: jobs that other workers hold, and may lose, and jobs waiting behind those.
select 1 from seqctl.jobs {using seqctl_jobs_active}
where state = 'active' and queue || '' {in :queues text} and (type {in :types text} or order_key is not null) limit 1;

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
  and not exists (select 1 from seqctl.pauses p where p.queue = h.stray and (p.until is null or p.until > {now}))
  and (:thorough = 1 or coalesce(
    (select 1 from seqctl.jobs j {using seqctl_jobs_ready} where j.state = 'ready' and j.queue = h.stray and j.type = h.type
     order by requires_network, priority desc, run_at, id limit 1),
    (select 1 from (select j.type from seqctl.jobs j {using seqctl_jobs_new} where j.state = 'new' and j.queue = h.stray
                    order by j.queue, j.id limit 2000) n where n.type = h.type limit 1)) = 1);

-- name: key_is_free
-- A job stays where it is while another of its key runs there.
(j.order_key is null or not exists (
    select 1 from seqctl.jobs h {using seqctl_jobs_holder}
    where h.order_key is not null and h.state in ('ready', 'active', 'detached') and h.state || '' <> 'ready'
      and h.queue = j.queue and h.order_key = j.order_key))

-- name: strays report
select id, order_key from seqctl.jobs j
where $pending and queue = :queue and type = :type and id > :after and $key_is_free order by id limit 2000;

-- name: adopt
update seqctl.jobs as j
set queue = :queue, state = case when order_key is null then 'ready' else 'new' end,
    dedupe_key = case when not exists (
        select 1 from seqctl.jobs o where o.queue = :queue and o.dedupe_key = j.dedupe_key and o.state <> 'failed'
    ) then dedupe_key end
where id {in :ids bigint} and state || '' in ('new', 'parked', 'ready') and queue || '' <> :queue and $key_is_free;

-- ---------------------------------------------------------------- For people

-- name: in_scope
(cast(:queue as text) is null or queue || '' = cast(:queue as text))
and (cast(:type as text) is null or type || '' = cast(:type as text))

-- name: page report
select $record from seqctl.jobs where $states and id > cast(:after as bigint) and $in_scope order by id limit :limit;

-- name: by_id report
select $record from seqctl.jobs where id {in :ids bigint} and $states and $in_scope order by id;

-- name: keys_of
select id, queue, order_key, dedupe_key from seqctl.jobs
where id {in :ids bigint} and coalesce(order_key, dedupe_key) is not null;

-- name: remove
delete from seqctl.jobs where id {in :ids bigint} and $states returning $returning;

-- name: retry
-- :batch is id -> [delay, may keep its dedupe key]. The id stays, and with it the job's place in its key's line.
-- If a newer job has taken the dedupe key, both run, and the newer one keeps the key.
update seqctl.jobs
set state = case when order_key is null then 'ready' else 'parked' end,
    attempts = 0, interruptions = 0, run_at = {now} + {field 0 bigint},
    last_error = null, failed_at = null, expires_at = null, progress = null,
    dedupe_key = case when dedupe_key is not null and {field 1 integer} = 1 and not exists (
        select 1 from seqctl.jobs o
        where o.queue = seqctl.jobs.queue and o.dedupe_key = seqctl.jobs.dedupe_key and o.state <> 'failed'
    ) then dedupe_key end
{batch} and state || '' = 'failed'
returning id;

-- name: edit
update seqctl.jobs set payload = {field 0 text} {batch} and state || '' not in ('active', 'detached') returning id;

-- name: restore
insert into seqctl.jobs (queue, payload, last_error, created_at, failed_at, type, state, attempts, run_at, priority,
                         requires_network, order_key, dedupe_key, external_id, expires_at, overrides, history)
select * from {rows :jobs
    queue text, payload text, last_error text, created_at bigint, failed_at bigint, type text, state text,
    attempts integer, run_at bigint, priority integer, requires_network integer, order_key text, dedupe_key text,
    external_id text, expires_at bigint, overrides text, history text} r
where true
$skip_duplicate
returning id;

-- name: counts report
select queue, type, state, count(*), count(*) filter (where run_at <= {now}), {now} - min(run_at),
       count(*) filter (where lease_until <= {now})
from seqctl.jobs group by queue, type, state;

-- name: key_holder
select $holder, $first_in_line from $key_rows k;

-- name: ahead
-- The due jobs of one line that come before a position. It counts at most :most, however long the line is.
select count(*) from (
    select 1 from seqctl.jobs {using seqctl_jobs_ready}
    where state = 'ready' and queue = :queue and type = :type and requires_network = :network and priority = :priority
      and (run_at, id) < (:run_at, :id) and run_at <= {now}
    order by run_at, id limit :most
) ahead;

-- name: promote
update seqctl.jobs
set run_at = case when run_at > {now} then {now} else run_at end, priority = coalesce(cast(:priority as integer), priority)
where id = :id and state || '' in ('new', 'parked', 'ready')
returning id;
