-- Writing outcomes, and keeping leases.
--
-- Every write is fenced: it applies only while `claims` still equals the token that the writer read. :tokens is a
-- JSON object of id -> token, and :ids has the same ids, so that the rows are found by their primary key.

-- name: delete
-- Ends jobs with one :outcome, and writes the receipts of those that it has deleted. It returns their ids joined by
-- commas, which is much quicker than a row for each. :type is null unless they all have the same one.
with gone as (
    delete from seqctl.jobs
    where id = any(:ids) and claims = (:tokens::jsonb ->> id::text)::bigint and (select {notify_if_awaited})
    returning id, queue, type, worker_id, {failures} as failures, created_at, {last_start} as started_at
)
insert into seqctl.receipts (number, block, finished_at, outcome, queue, worker_id, process,
                             types, ids, failures, created_ago, started_ago)
select max(nextval('seqctl.receipt_numbers')), id / 64, (select :now), :outcome::text, queue, worker_id, :process::text,
       coalesce(array_agg(type) filter (where :type::text is null), array[:type::text]),
       array_agg(id), array_agg(failures), array_agg((select :now) - created_at), array_agg((select :now) - started_at)
from gone group by id / 64, queue, worker_id
returning array_to_string(ids, ',');

-- name: write_receipts
-- Empty: `delete` does it. On SQLite, where a statement changes only one table, this precedes `delete`.

-- name: delete_without_receipts
delete from seqctl.jobs
where id = any(:ids) and claims = (:tokens::jsonb ->> id::text)::bigint and (select {notify_if_awaited})
returning id::text;

-- name: failures
-- An attempt that completes after its timeout has been counted as a failure already.
attempts - case when overrun_at is not null and attempts > 0 and cast(:outcome as text) = 'completed' then 1 else 0 end

-- name: last_start
-- A job that was claimed and handed back has not started.
case when attempts > 0 or state not in ('new', 'parked', 'ready') then started_at end

-- name: keep_results
-- Precedes the delete. :kept is id -> the fields below. The row locks keep each token as it is until then.
insert into seqctl.results (id, kept_until, finished_at, created_at, started_at, failures, outcome, queue, type,
                            worker_id, process, result_error, result, payload)
select id, :now + (:kept::jsonb -> id::text ->> 'keep')::bigint, :now, created_at, {last_start}, {failures},
       :outcome::text, queue, type, worker_id, :process::text,
       :kept::jsonb -> id::text ->> 'result_error', :kept::jsonb -> id::text ->> 'result', payload
from seqctl.jobs where id = any(:ids) and claims = (:kept::jsonb -> id::text ->> 'token')::bigint
for update
on conflict do nothing;

-- name: notify_if_awaited
-- Always true. Whoever is in `app.wait` holds the first lock. The second lets only one commit at a time notify, for
-- the reason given in db/notifications.py.
case when pg_try_advisory_lock(1936028008, 0) then pg_advisory_unlock(1936028008, 0)
     when pg_try_advisory_xact_lock(1936028008, 1) then pg_notify('seqctl_finished', '')::text = ''
     else true end

-- name: wake_waiters
select {notify_if_awaited};

-- name: settle
-- Every other outcome. :changes is id -> the fields below. Raising `claims` makes a second settle, or a late one,
-- match nothing. A failure is added to the history with the store's time between its two parts.
update seqctl.jobs j
set claims = abs(claims) + 1, lease_until = null, overrun_at = null,
    (state, attempts, run_at, failed_at, last_error, history, external_id, interruptions) = (
        select c.state, j.attempts + c.attempts_used, coalesce(:now + c.delay, j.run_at),
               case when c.history_after is null then j.failed_at else :now end, coalesce(c.error, j.last_error),
               coalesce(c.history_before || :now || c.history_after, j.history), c.external_id, c.interruptions
        from jsonb_to_record(:changes::jsonb -> j.id::text) as c (
            state text, attempts_used integer, delay bigint, error text, history_before text, history_after text,
            external_id text, interruptions integer))
where id = any(:ids) and claims = (:changes::jsonb -> id::text ->> 'token')::bigint
returning id::text;

-- name: seize
-- Precedes the delete of jobs that must go whoever holds them: it gives them a token that only that delete has.
update seqctl.jobs set claims = :token where id = any(:ids) and state || '' = any(:states);

-- name: renew
-- Skips a row that is being settled, so that a worker's renewal can never deadlock with its own settle.
update seqctl.jobs
set lease_until = :now + :lease, progress = coalesce((:progress::jsonb ->> id::text)::float, progress)
where ctid = any(array(
    select ctid from seqctl.jobs where id = any(:ids) and claims = (:tokens::jsonb ->> id::text)::bigint
    for update skip locked));

-- name: still_held
select id::text from seqctl.jobs where id = any(:ids) and claims = (:tokens::jsonb ->> id::text)::bigint;

-- name: save_external_id
update seqctl.jobs set external_id = :external_id where id = :id and claims = :token;

-- name: job_rows
-- The columns that a claim returns, for settling jobs that no handler here holds, then the external id.
select cast(id as text), queue, claims, convert_to(case when :with_payload = 1 then payload else '' end, 'UTF8'),
       attempts + 1, type, priority, run_at, requires_network, order_key, dedupe_key, interruptions, overrides,
       case when :with_history = 1 then history end, created_at, edited_at, external_id
from seqctl.jobs where id = any(:ids) and state || '' = any(:states) order by jobs.id;

-- name: short_lock_timeout
-- For a change that holds order-key locks, which workers need, while it may wait for a caller's open transaction.
select set_config('lock_timeout', '200ms', true);

-- name: wake_workers
select pg_notify('seqctl_jobs', '') is null;
