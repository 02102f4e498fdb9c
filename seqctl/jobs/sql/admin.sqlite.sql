-- name: record_columns
id, cast(id as text) as shown, queue, cast(payload as blob), last_error, created_at,
case when state = 'failed' then failed_at end, type, state, attempts, run_at, priority, requires_network, order_key,
dedupe_key, external_id, expires_at, progress, overrides, history, imported_at, worker_id, lease_until, interruptions,
claims, edited_at, failed_at, overrun_at,
case when attempts > 0 or state not in ('new', 'parked', 'ready') then started_at end

-- name: record_bytes
length(cast(payload as blob)) + coalesce(length(cast(history as blob)), 0) + coalesce(length(cast(last_error as blob)), 0)

-- name: failed_or_detached_page
select id, {record_bytes} from seqctl_jobs indexed by seqctl_jobs_failed_or_detached
where (state = 'failed' or state = 'detached') and state = :state and id > :after and {in_scope}
order by id limit :limit;

-- name: no_payload
x''

-- name: newest_failures
select {failure_columns} from seqctl_jobs indexed by seqctl_jobs_failing
where (attempts > 0 or failed_at is not null) and (state = 'failed') = :gave_up
  and state || '' = any(:states) and {in_scope}
order by failed_at desc limit :limit;

-- name: mark_removed
insert into seqctl_imports (number, at_ms, kind, store, event)
select id, coalesce(imported_at, created_at) / 1000, 'job', :store, 'removed' from seqctl_jobs
where (id, claims) in (select cast(key as integer), value from json_each(:tokens))
on conflict (number, at_ms, kind, store) do update set event = 'removed';

-- name: retry
update seqctl_jobs as j
set state = case when overrun_at is not null then 'active' when order_key is null then 'ready' else 'parked' end,
    claims = claims + case when overrun_at is null then 1 else 0 end,
    attempts = 0, interruptions = 0, run_at = :now + json_extract(b.fields, '$.delay'),
    started_at = null, last_error = null, failed_at = null, expires_at = null, progress = null,
    dedupe_key = case when json_extract(b.fields, '$.keeps_key') and not {dedupe_key_is_taken} then dedupe_key end
from (select cast(key as integer) as job_id, value as fields from json_each(:batch)) b
where id = b.job_id and state || '' = 'failed' and not (:unless_key_taken and {dedupe_key_is_taken})
returning id;

-- name: edit
update seqctl_jobs set payload = b.new_payload, edited_at = :now, claims = claims + 1
from (select cast(key as integer) as job_id, value as new_payload from json_each(:payloads)) b
where id = b.job_id and state || '' not in ('active', 'detached') and overrun_at is null
  and claims = coalesce(:claims, claims)
returning id;

-- name: restored_rows
(select json_extract(value, '$.queue') as queue, json_extract(value, '$.payload') as payload,
        json_extract(value, '$.last_error') as last_error, json_extract(value, '$.created_at') as created_at,
        json_extract(value, '$.failed_at') as failed_at, json_extract(value, '$.type') as type,
        json_extract(value, '$.state') as state, json_extract(value, '$.attempts') as attempts,
        json_extract(value, '$.run_at') as run_at, json_extract(value, '$.priority') as priority,
        json_extract(value, '$.requires_network') as requires_network, json_extract(value, '$.order_key') as order_key,
        json_extract(value, '$.dedupe_key') as dedupe_key, json_extract(value, '$.external_id') as external_id,
        json_extract(value, '$.expires_at') as expires_at, json_extract(value, '$.overrides') as overrides,
        json_extract(value, '$.history') as history, json_extract(value, '$.started_at') as started_at,
        json_extract(value, '$.worker_id') as worker_id
 from json_each(:jobs))

-- name: counts report
-- SQLite groups by sorting. The claim index has most jobs in order already, so only the rest are sorted.
with retrying as materialized (
    select queue, type, count(*) as total from seqctl_jobs indexed by seqctl_jobs_failing
    where (attempts > 0 or failed_at is not null) and (state = 'failed') = 0 and state || '' = 'ready' and attempts > 0
    group by queue, type)
select queue, type, 'ready', count(*), count(*) filter (where run_at <= :now), :now - min(run_at), 0, null,
       coalesce((select total from retrying r where r.queue = j.queue and r.type = j.type), 0)
from seqctl_jobs j indexed by seqctl_jobs_ready where state = 'ready' group by queue, type
union all
select queue, type, state, count(*), count(*) filter (where run_at <= :now), :now - min(run_at),
       count(*) filter (where lease_until <= :now), :now - min(lease_until),
       count(*) filter (where attempts > 0 and state in ('new', 'parked'))
from (
    select queue, type, state, run_at, lease_until, attempts from seqctl_jobs indexed by seqctl_jobs_active
    where state = 'active'
    union all
    select queue, type, state, run_at, lease_until, attempts from seqctl_jobs indexed by seqctl_jobs_waiting_for_key
    where state in ('new', 'parked')
    union all
    select queue, type, state, run_at, lease_until, attempts from seqctl_jobs indexed by seqctl_jobs_failed_or_detached
    where state = 'failed' or state = 'detached'
) group by queue, type, state;
