-- For people and programs that look at jobs or step in.

-- name: record_columns
id, cast(id as text) as shown, queue, convert_to(payload, 'UTF8'), last_error, created_at,
case when state = 'failed' then failed_at end, type, state, attempts, run_at, priority, requires_network, order_key,
dedupe_key, external_id, expires_at, progress, overrides, history, imported_at, worker_id, lease_until, interruptions,
claims, edited_at, failed_at, overrun_at,
case when attempts > 0 or state not in ('new', 'parked', 'ready') then started_at end

-- name: in_scope
(cast(:queue as text) is null or queue || '' = cast(:queue as text))
and (cast(:type as text) is null or type || '' = cast(:type as text))
and attempts + 0 >= cast(:least_attempts as integer)

-- name: record_bytes
-- Bulk work asks for sizes first, and then for as many jobs as fit in memory.
octet_length(payload) + coalesce(octet_length(history), 0) + coalesce(octet_length(last_error), 0)

-- name: page
-- Not a report: on stale statistics that would be planned as a scan and a sort for every page.
select id, {record_bytes} from seqctl.jobs
where state || '' = any(:states) and id > cast(:after as bigint) and {in_scope} order by id limit :limit;

-- name: newest_page
select id, {record_bytes} from seqctl.jobs
where id < cast(:before as bigint) and {in_scope} order by id desc limit :limit;

-- name: failed_or_detached_page
-- Uses their own index, however many pending jobs lie between them.
select id, {record_bytes} from seqctl.jobs
where (state = 'failed' or state = 'detached') and state between cast(:state as text) and cast(:state as text)
  and id > cast(:after as bigint) and {in_scope}
order by state, id limit :limit;

-- name: failure_columns
-- The same as record_columns, without the payload. The history is needed only for a job that 0.1.0 left retrying.
id, cast(id as text) as shown, queue, {no_payload}, last_error, created_at,
case when state = 'failed' then failed_at end, type, state, attempts, run_at, priority, requires_network, order_key,
dedupe_key, external_id, expires_at, progress, overrides, case when failed_at is null then history end, imported_at,
worker_id, lease_until, interruptions, claims, edited_at, failed_at, overrun_at

-- name: no_payload
''::bytea

-- name: newest_failures
-- Failed jobs if :gave_up, and otherwise retrying ones.
select {failure_columns} from seqctl.jobs
where (attempts > 0 or failed_at is not null) and (state = 'failed') = (cast(:gave_up as integer) = 1)
  and state || '' = any(:states) and {in_scope}
order by (state = 'failed'), failed_at desc nulls last limit :limit;

-- name: by_id
select {record_columns} from seqctl.jobs where id = any(:ids) and state || '' = any(:states) and {in_scope} order by id;

-- name: sizes_by_id
select id, {record_bytes} from seqctl.jobs where id = any(:ids) order by id;

-- name: mark_removed
-- Precedes a delete that has the same :tokens. The row locks keep a worker from claiming a job between the two.
insert into seqctl.imports (number, at_ms, kind, store, event)
select id, coalesce(imported_at, created_at) / 1000, 'job', :store::text, 'removed' from seqctl.jobs
where id = any(:ids) and claims = (:tokens::jsonb ->> id::text)::bigint
order by id for update
on conflict (number, at_ms, kind, store) do update set event = 'removed';

-- name: retry
-- :batch is id -> {delay, keeps_key}. The id stays, and with it the job's place among those of its
-- order key. A job whose dedupe key is taken stays failed if :unless_key_taken, and otherwise runs without the key.
-- One whose last attempt still runs stays with its worker until that code ends: see overruns.sql.
update seqctl.jobs j
set state = case when overrun_at is not null then 'active' when order_key is null then 'ready' else 'parked' end,
    claims = claims + case when overrun_at is null then 1 else 0 end,
    attempts = 0, interruptions = 0, run_at = :now + (:batch::jsonb -> id::text ->> 'delay')::bigint,
    started_at = null, last_error = null, failed_at = null, expires_at = null, progress = null,
    dedupe_key = case when :batch::jsonb -> id::text ->> 'keeps_key' = '1' and not {dedupe_key_is_taken} then dedupe_key end
where id = any(:ids) and state || '' = 'failed' and not (:unless_key_taken::integer = 1 and {dedupe_key_is_taken})
returning id;

-- name: last_errors
select id, last_error from seqctl.jobs where id = any(:ids) and state || '' = 'failed';

-- name: edit
-- :payloads is id -> payload. With :claims, only a job that has not been started or changed since it had that count.
update seqctl.jobs set payload = :payloads::jsonb ->> id::text, edited_at = :now, claims = claims + 1
where id = any(:ids) and state || '' not in ('active', 'detached') and overrun_at is null
  and claims = coalesce(:claims::bigint, claims)
returning id;

-- name: taken_order_keys
select k.queue, k.key from {key_rows} where coalesce({holder_of_key}, {first_waiting_for_key}) is not null;

-- name: restore
-- A job whose dedupe key is taken is added without it.
insert into seqctl.jobs (queue, payload, last_error, created_at, failed_at, type, state, attempts, run_at, priority,
                         requires_network, order_key, external_id, expires_at, overrides, history, started_at, worker_id,
                         imported_at, dedupe_key)
select queue, payload, last_error, created_at, failed_at, type, state, attempts, run_at, priority,
       requires_network, order_key, external_id, expires_at, overrides, history, started_at, worker_id, (select :now),
       case when state = 'failed' or not {dedupe_key_is_taken} then dedupe_key end
from {restored_rows} j;

-- name: restored_rows
(select * from json_to_recordset(:jobs::json) as r (
    queue text, payload text, last_error text, created_at bigint, failed_at bigint, type text, state text,
    attempts integer, run_at bigint, priority integer, requires_network integer, order_key text, dedupe_key text,
    external_id text, expires_at bigint, overrides text, history text, started_at bigint, worker_id text))

-- name: counts report
select queue, type, state, count(*), count(*) filter (where run_at <= (select :now)), :now - min(run_at),
       count(*) filter (where lease_until <= (select :now)), :now - min(lease_until),
       count(*) filter (where attempts > 0 and state in ('new', 'parked', 'ready'))
from seqctl.jobs group by queue, type, state;

-- name: count_ahead
-- The due jobs of one type that have a higher priority, or the same one and come before a position. It reads no delayed
-- job, and counts at most :most in each index range. claim.sql explains bands and stages.
select cast(sum(jobs) as bigint) from (
    select (select count(*) from (
                select 1 from seqctl.jobs
                where state = 'ready' and queue = :queue and type = :type and requires_network = :network
                  and priority = l.level and (run_at, id) < (l.before_at, l.before_id)
                order by run_at, id limit :most) ahead) as jobs
    from (select cast(:priority as integer) as level, cast(:run_at as bigint) as before_at, cast(:id as bigint) as before_id
          union all
          select 0, :now + 1, 0 where :priority < 0) l
    union all
    select (select count(*) from (
                select 1 from seqctl.jobs
                where {ranked} and queue = :queue and {band} = +b.band and {stage} = -1 and type = :type
                  and requires_network = :network and priority > :priority limit :most) awake)
           + (select count(*) from (
                select 1 from seqctl.jobs
                where {ranked} and queue = :queue and {band} = +b.band and {stage} between 1 and :now
                  and type || '' = :type and requires_network = :network and priority > :priority limit :most) asleep)
    from (select 1 as band union all select -1) b
) counts;

-- name: promote
update seqctl.jobs
set run_at = case when run_at > :now then :now else run_at end, priority = coalesce(cast(:priority as integer), priority)
where id = :id and (state || '' in ('new', 'parked', 'ready') or state || '' = 'active' and overrun_at is not null)
returning id;
