-- What a worker writes about the jobs that it holds.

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
