-- name: write_receipts
-- t.rowid is a job's position in :tokens, so the numbers rise by one for each job.
insert into seqctl_receipts (number, block, finished_at, outcome, queue, worker_id, process,
                             types, ids, failures, created_ago, started_ago)
select (select coalesce(max(number), 0) from seqctl_receipts) + max(t.rowid) + 1,
       j.id / 64, :now, :outcome, queue, worker_id, :process,
       iif(:type is null, json_group_array(j.type) filter (where :type is null), json_array(:type)),
       json_group_array(j.id), json_group_array({failures}),
       json_group_array(:now - created_at), json_group_array(:now - {last_start})
from json_each(:tokens) t cross join seqctl_jobs j on j.id = cast(t.key as integer)
where j.claims = t.value group by j.id / 64, queue, worker_id
returning trim(ids, '[]');

-- name: keep_results
insert or replace into seqctl_results (id, kept_until, finished_at, created_at, started_at, failures, outcome, queue,
                                       type, worker_id, process, result_error, result, payload)
select j.id, :now + json_extract(k.value, '$.keep'), :now, created_at, {last_start}, {failures},
       :outcome, queue, j.type, worker_id, :process,
       json_extract(k.value, '$.result_error'), json_extract(k.value, '$.result'), payload
from json_each(:kept) k cross join seqctl_jobs j on j.id = cast(k.key as integer)
where j.claims = json_extract(k.value, '$.token');

-- name: delete_without_receipts
{delete}
returning cast(id as text);

-- name: delete
-- The join is quicker than `(id, claims) in (...)`, for which SQLite builds a second temporary index.
delete from seqctl_jobs
where id in (select j.id from json_each(:tokens) t cross join seqctl_jobs j on j.id = cast(t.key as integer)
             where j.claims = t.value)

-- name: settle
update seqctl_jobs
set claims = abs(claims) + 1, lease_until = null, overrun_at = null,
    state = json_extract(c.fields, '$.state'),
    attempts = attempts + json_extract(c.fields, '$.attempts_used'),
    run_at = coalesce(:now + json_extract(c.fields, '$.delay'), run_at),
    failed_at = case when json_extract(c.fields, '$.history_after') is null then failed_at else :now end,
    last_error = coalesce(json_extract(c.fields, '$.error'), last_error),
    history = coalesce(json_extract(c.fields, '$.history_before') || :now || json_extract(c.fields, '$.history_after'), history),
    external_id = json_extract(c.fields, '$.external_id'),
    interruptions = json_extract(c.fields, '$.interruptions')
from (select cast(key as integer) as job_id, value as fields from json_each(:changes)) c
where id = c.job_id and claims = json_extract(c.fields, '$.token')
returning cast(id as text);

-- name: renew
update seqctl_jobs
set lease_until = :now + :lease, progress = coalesce(json_extract(:progress, '$."' || id || '"'), progress)
where (id, claims) in (select cast(key as integer), value from json_each(:tokens));

-- name: still_held
select cast(id as text) from seqctl_jobs where (id, claims) in (select cast(key as integer), value from json_each(:tokens));

-- name: job_rows
select cast(id as text), queue, claims, cast(case when :with_payload then payload else '' end as blob),
       attempts + 1, type, priority, run_at, requires_network, order_key, dedupe_key, interruptions, overrides,
       case when :with_history then history end, created_at, edited_at, external_id
from seqctl_jobs
where id in (select value from json_each(:ids)) and state || '' in (select value from json_each(:states))
order by id;

-- SQLite has one writer at a time, and its workers notice any write, so these are empty.

-- name: short_lock_timeout
-- name: wake_workers
-- name: wake_waiters
