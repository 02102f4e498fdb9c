-- The concurrency and rate limits of types. See jobs/limits.py.

-- name: limited_types
select type, concurrency from seqctl.types where concurrency is not null or rate_max is not null;

-- name: lock_limits
-- A worker that finds a type's row locked comes back in a moment, and meanwhile claims other types.
select type, concurrency, rate_max, rate_per_ms, starts from seqctl.types where type = any(:types)
for update skip locked;

-- name: count_active
-- Runs as a statement after lock_limits, so that it sees the claims of whoever held the lock before.
select type, count(*) from seqctl.jobs where state = 'active' and type = any(:types) group by type;

-- name: record_starts
update seqctl.types set starts = :starts where type = :type;
