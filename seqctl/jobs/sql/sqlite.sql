-- name: lock_keys
-- name: and_locked
-- name: impatient

-- name: resting
$states

-- name: line
-- Without a LIMIT of its own, which would make SQLite read each line in full before merging.
select rowid as place, run_at, id from seqctl.jobs {using seqctl_jobs_ready} where $in_line

-- name: counts report
-- SQLite groups by sorting. The claim index has most jobs in order already, so only the rest are sorted.
select queue, type, 'ready', $tallies, 0, null from seqctl.jobs {using seqctl_jobs_ready} where state = 'ready' group by queue, type
union all
select queue, type, state, $tallies, $lost_tallies from (
    select queue, type, state, run_at, lease_until from seqctl.jobs {using seqctl_jobs_active} where state = 'active'
    union all
    select queue, type, state, run_at, lease_until from seqctl.jobs {using seqctl_jobs_line} where state in ('new', 'parked')
    union all
    select queue, type, state, run_at, lease_until from seqctl.jobs {using seqctl_jobs_resting} where state = 'failed' or state = 'detached'
) group by queue, type, state;
