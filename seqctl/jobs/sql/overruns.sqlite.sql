-- name: lost_failed_overruns
select id from seqctl_jobs indexed by seqctl_jobs_active
where (state = 'active' or overrun_at is not null) and state || '' = 'failed' and lease_until <= :now limit 500;
