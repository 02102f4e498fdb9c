-- For people and programs that look at jobs or step in.

-- name: in_scope
(cast(:queue as text) is null or queue || '' = cast(:queue as text))
and (cast(:type as text) is null or type || '' = cast(:type as text))

-- name: page
-- Not a report: on stale statistics that would be planned as a scan and a sort for every page.
select $record from seqctl.jobs where $states and id > cast(:after as bigint) and $in_scope order by id limit :limit;

-- name: resting_page
-- Failed or detached jobs, by seqctl_jobs_resting, however many pending ones lie between them.
select $record from seqctl.jobs {using seqctl_jobs_resting}
where $resting and id > cast(:after as bigint) and $in_scope order by state, id limit :limit;

-- name: by_id
select $record from seqctl.jobs where id {in :ids bigint} and $states and $in_scope order by id;

-- name: keys_of
select id, queue, order_key, dedupe_key from seqctl.jobs
where id {in :ids bigint} and coalesce(order_key, dedupe_key) is not null;

-- name: forget_imports
-- Precedes a remove, so that an export can bring the jobs back.
delete from seqctl.imports where number {in :ids bigint} and kind = 'job'
  and at_ms = (select coalesce(imported_at, created_at) / 1000 from seqctl.jobs where id = number and $states);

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
-- As in retry, a job whose dedupe key is taken runs without it.
insert into seqctl.jobs (queue, payload, last_error, created_at, failed_at, type, state, attempts, run_at, priority,
                         requires_network, order_key, external_id, expires_at, overrides, history, imported_at, dedupe_key)
select queue, payload, last_error, created_at, failed_at, type, state, attempts, run_at, priority,
       requires_network, order_key, external_id, expires_at, overrides, history, (select {now}),
       case when dedupe_key is null or state = 'failed' or not exists (
           select 1 from seqctl.jobs o where o.queue = r.queue and o.dedupe_key = r.dedupe_key and o.state <> 'failed'
       ) then dedupe_key end
from {rows :jobs
    queue text, payload text, last_error text, created_at bigint, failed_at bigint, type text, state text,
    attempts integer, run_at bigint, priority integer, requires_network integer, order_key text, dedupe_key text,
    external_id text, expires_at bigint, overrides text, history text} r
returning id;

-- name: tallies
count(*), count(*) filter (where run_at <= (select {now})), {now} - min(run_at)

-- name: lost_tallies
count(*) filter (where lease_until <= (select {now})), {now} - min(lease_until)

-- name: counts report
select queue, type, state, $tallies, $lost_tallies
from seqctl.jobs group by queue, type, state;

-- name: key_holder
select $holder, $first_in_line from $key_rows k;

-- name: ahead
-- The jobs of one line that come before a position. It counts at most :most, however long the line is.
select count(*) from (
    select 1 from seqctl.jobs {using seqctl_jobs_ready}
    where state = 'ready' and queue = :queue and type = :type and requires_network = :network and priority = :priority
      and (run_at, id) < (:run_at, :id)
    order by run_at, id limit :most
) ahead;

-- name: promote
update seqctl.jobs
set run_at = case when run_at > {now} then {now} else run_at end, priority = coalesce(cast(:priority as integer), priority)
where id = :id and $still_pending
returning id;
