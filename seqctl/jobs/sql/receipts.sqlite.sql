-- name: receipt_columns
outcome, queue, worker_id, process, finished_at, types, ids, failures, created_ago, started_ago

-- name: receipt_has_type
(:type is null or :type in (select value from json_each(types)))

-- name: result_bytes
length(cast(payload as blob)) + coalesce(length(cast(result as blob)), 0)

-- name: payload_bytes
cast(payload as blob)

-- name: drop_receipts
delete from seqctl_receipts where number <= :last;

-- name: drop_results
delete from seqctl_results where id = any(:ids);

-- SQLite has no notifications, so this is empty.

-- name: ask_for_notifications
