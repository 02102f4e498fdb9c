-- name: lock_keys
-- name: and_locked

-- name: resting
$states

-- name: line
-- Without a LIMIT of its own, which would make SQLite read each line in full before merging.
select rowid as place, run_at, id from seqctl.jobs {using seqctl_jobs_ready} where $in_line
