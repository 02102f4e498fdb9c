-- When the job's attempt timed out, for as long as that attempt's code still runs. Until then the job holds its order
-- key and counts against its type's limit, even if it has failed. See jobs/sql/overruns.sql.
alter table seqctl.jobs add column overrun_at bigint;

drop index seqctl.seqctl_jobs_active;
create index seqctl_jobs_active on seqctl.jobs (type) where state = 'active' or overrun_at is not null;

drop index seqctl.seqctl_jobs_holder;
create unique index seqctl_jobs_holder on seqctl.jobs (queue, order_key)
    where order_key is not null and (state in ('ready', 'active', 'detached') or overrun_at is not null);
