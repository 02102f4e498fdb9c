-- The same as in 7-overrun.postgres.sql, which explains it.

alter table seqctl_jobs add column overrun_at integer;

drop index seqctl_jobs_active;
create index seqctl_jobs_active on seqctl_jobs (type) where state = 'active' or overrun_at is not null;

drop index seqctl_jobs_holder;
create unique index seqctl_jobs_holder on seqctl_jobs (queue, order_key)
    where order_key is not null and (state in ('ready', 'active', 'detached') or overrun_at is not null);
