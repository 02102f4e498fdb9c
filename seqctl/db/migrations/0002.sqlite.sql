-- The same changes as in 0002.postgres.sql, which explains them.

create table seqctl_store (
    id text primary key,
    last_v1_job_id bigint not null,
    last_v1_message_id bigint not null default 0
);
insert into seqctl_store (id, last_v1_job_id)
select lower(hex(randomblob(8))), coalesce(max(id), 0) from seqctl_jobs;

alter table seqctl_jobs add column edited_at bigint;

drop index seqctl_jobs_dedupe;
create unique index seqctl_jobs_dedupe on seqctl_jobs (queue, type, dedupe_key)
    where dedupe_key is not null and state <> 'failed';

drop index seqctl_jobs_line;
create index seqctl_jobs_waiting_for_key on seqctl_jobs (queue, order_key, id) where state in ('new', 'parked');
drop index seqctl_jobs_resting;
create index seqctl_jobs_failed_or_detached on seqctl_jobs (state, id) where state = 'failed' or state = 'detached';
