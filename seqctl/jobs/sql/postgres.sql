-- name: lock_keys
-- A statement of its own, so that the next one's snapshot sees what the previous holder did. Keys share 64
-- locks, which bounds the lock table, and they are taken in order, which rules out deadlock.
select count(pg_advisory_xact_lock(1936028003, bucket))
from unnest(array(select distinct hashtext(queue || key) & 63 from $key_rows k order by 1)) bucket;

-- name: impatient
-- For a change that takes a dedupe key while it holds up workers: a caller's open transaction may have that key.
select set_config('lock_timeout', '200ms', true);

-- name: resting
-- BETWEEN keeps state in the sort, which the primary key then cannot provide.
(state = 'failed' or state = 'detached') and state between cast(:state as text) and cast(:state as text)

-- name: and_locked
-- Locks in a condition, because Postgres treats the rows of a FOR UPDATE as unsorted, and would lock every line in
-- full to sort them. The columns are compared again under the lock, in case the job has just changed hands.
and exists (select 1 from seqctl.jobs k where k.ctid = j.ctid and k.state || '' = 'ready' and k.claims = j.claims
            for update skip locked)

-- name: line
$capped_line
