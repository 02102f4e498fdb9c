-- One row. The id tells this store from every other: in exports, in moves and in idempotency keys.
create table seqctl.store (
    id text primary key,
    -- Work up to these ids was stored by 0.1.0, and keeps the idempotency key that 0.1.0 sent for it.
    last_v1_job_id bigint not null,
    last_v1_message_id bigint not null default 0
);
insert into seqctl.store (id, last_v1_job_id)
select left(md5(cast(gen_random_uuid() as text)), 16), coalesce(max(id), 0) from seqctl.jobs;

alter table seqctl.jobs add column edited_at bigint;  -- when its payload was last replaced

-- A dedupe key belongs to one type in one queue.
drop index seqctl.seqctl_jobs_dedupe;
create unique index seqctl_jobs_dedupe on seqctl.jobs (queue, type, dedupe_key)
    where dedupe_key is not null and state <> 'failed';

alter index seqctl.seqctl_jobs_line rename to seqctl_jobs_waiting_for_key;
alter index seqctl.seqctl_jobs_resting rename to seqctl_jobs_failed_or_detached;
