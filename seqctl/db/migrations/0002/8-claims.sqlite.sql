-- The same changes as in 8-claims.postgres.sql, which explains them.

alter table seqctl_jobs add column woken_at bigint;

create index seqctl_jobs_ranked on seqctl_jobs (
    queue,
    (case when priority > 0 then 1 else -1 end),
    (case when state = 'new' then 0 when run_at > coalesce(woken_at, created_at) then run_at else -1 end),
    type, requires_network, priority desc, run_at, id
) where priority <> 0 and (state = 'new' or state = 'ready');
