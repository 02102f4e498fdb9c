-- name: type_rows
(select json_extract(value, '$.type') as type, json_extract(value, '$.app') as app from json_each(:types)) t

-- name: pending_of_keys
select k.key, j.type, j.id from {key_rows} cross join seqctl_jobs j indexed by seqctl_jobs_waiting_for_key
where j.state in ('new', 'parked') and j.queue = k.queue and j.order_key = k.key
union all
select k.key, j.type, j.id from {key_rows} cross join seqctl_jobs j where j.id = {holder_of_key} and j.state || '' = 'ready';

-- name: lock_holders
-- Empty: SQLite has one writer at a time.
