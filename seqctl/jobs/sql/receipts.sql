-- Reading what finished jobs have left, and dropping it. settle.sql writes it.

-- name: is_recent
-- A receipt lasts 24 hours. It is not shown after that, even if no worker has dropped it yet.
finished_at > :now - 86400000000

-- name: receipt_columns
outcome, queue, worker_id, process, finished_at, array_to_json(types)::text,
array_to_json(ids)::text, array_to_json(failures)::text, array_to_json(created_ago)::text, array_to_json(started_ago)::text

-- name: finished_in_scope
outcome || '' = any(:outcomes) and finished_at >= cast(:since as bigint)
and (cast(:queue as text) is null or queue || '' = cast(:queue as text))

-- name: receipt_has_type
(:type::text is null or :type::text = any(types))

-- name: result_has_type
(cast(:type as text) is null or type = cast(:type as text))

-- name: receipt_blocks
select block from seqctl.receipts
where block < cast(:before as bigint) and {is_recent} and {finished_in_scope} and {receipt_has_type}
order by block desc limit :limit;

-- name: receipts
select {receipt_columns} from seqctl.receipts
where block = any(:blocks) and {is_recent} and {finished_in_scope} and {receipt_has_type};

-- name: result_bytes
octet_length(payload) + coalesce(octet_length(result), 0)

-- name: result_sizes
select id, {result_bytes} from seqctl.results
where id < cast(:before as bigint) and kept_until + 0 > :now and {finished_in_scope} and {result_has_type}
order by id desc limit :limit;

-- name: result_sizes_by_id
select id, {result_bytes} from seqctl.results where id = any(:ids) order by id;

-- name: payload_bytes
convert_to(payload, 'UTF8')

-- name: results
select id, outcome, queue, type, worker_id, process, finished_at, failures, created_at, started_at,
       kept_until, {payload_bytes}, result, result_error
from seqctl.results where id = any(:ids) and kept_until + 0 > :now and {finished_in_scope} and {result_has_type}
order by id;

-- name: last_old_receipt
-- Of the oldest :limit rows, the last that is past the age or the count, and how many are.
select max(number), count(*) from (select number, finished_at from seqctl.receipts order by number limit :limit) oldest
where not ({is_recent}) or number <= (select max(number) from seqctl.receipts) - :most;

-- name: drop_receipts
delete from seqctl.receipts
where ctid = any(array(select ctid from seqctl.receipts where number <= :last for update skip locked));

-- name: old_results
select id, {result_bytes} from seqctl.results where kept_until <= :now order by kept_until limit :limit;

-- name: drop_results
delete from seqctl.results
where ctid = any(array(select ctid from seqctl.results where id = any(:ids) for update skip locked));

-- name: unfinished
select id from seqctl.jobs where id = any(:ids) and state || '' <> 'failed';

-- name: ask_for_notifications
-- Workers notify only while someone holds this lock: see settle.sql. It is not taken on a connection that cannot
-- listen, as behind a pooler. Returns whether notifications will come.
select 1 where case when exists (select from pg_listening_channels()) then pg_try_advisory_lock_shared(1936028008, 0) end;
