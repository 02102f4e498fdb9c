-- name: lock_keys
-- A statement of its own, so that the next one's snapshot sees what the previous holder did. Keys share 64
-- locks, which bounds the lock table, and they are taken in order, which rules out deadlock.
select count(pg_advisory_xact_lock(1936028003, bucket))
from unnest(array(select distinct hashtext(queue || key) & 63 from $key_rows k order by 1)) bucket;

-- name: line
$capped_line
