-- When a worker last noticed that this job's delay had ended. Only a job with a priority other than 0 needs that.
alter table seqctl.jobs add column woken_at bigint;

-- The jobs with a priority other than 0. jobs/sql/claim.sql explains the two expressions, as `band` and `stage`.
create index seqctl_jobs_ranked on seqctl.jobs (
    queue,
    (case when priority > 0 then 1 else -1 end),
    (case when state = 'new' then 0 when run_at > coalesce(woken_at, created_at) then run_at else -1 end),
    type, requires_network, priority desc, run_at, id
) where priority <> 0 and state in ('new', 'ready');
