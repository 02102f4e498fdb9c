-- Pieces that the other files share.
-- A condition written as state || '' is one that must not steer the planner to a partial index.

-- name: record
id, cast(id as text) as shown, queue, {bytes payload}, last_error, created_at, failed_at, type, state, attempts, run_at,
priority, requires_network, order_key, dedupe_key, external_id, expires_at, progress, overrides, history,
imported_at, worker, lease_until, interruptions, claims

-- name: pending
state in ('new', 'parked', 'ready')

-- name: unexpired
-- Workers leave an expired job alone until they delete it: a caller's transaction may hold it, by free_dedupe_key.
(expires_at is null or expires_at > {now})

-- name: still_pending
state || '' in ('new', 'parked', 'ready')
