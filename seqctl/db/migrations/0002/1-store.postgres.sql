-- A table needs a primary key to be updated while a publication covers it.
-- oldest_compatible is the oldest schema version whose seqctl may still use this store.
alter table seqctl.schema_version add primary key (version), add column oldest_compatible integer not null default 2;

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

-- A 0.1.0 worker reads the version only when it starts. With this column renamed, one that was frozen or cut off
-- during the upgrade can claim nothing afterwards.
alter table seqctl.jobs rename column worker to worker_id;

-- A dedupe key belongs to one type in one queue.
drop index seqctl.seqctl_jobs_dedupe;
create unique index seqctl_jobs_dedupe on seqctl.jobs (queue, type, dedupe_key)
    where dedupe_key is not null and state <> 'failed';

alter index seqctl.seqctl_jobs_line rename to seqctl_jobs_waiting_for_key;
alter index seqctl.seqctl_jobs_resting rename to seqctl_jobs_failed_or_detached;

-- The ledger of jobs and dead letters that came by import or move, or left by `remove --export`.
alter table seqctl.imports
    add column store text not null default '',  -- the id of the store that it is from; empty if that is not known
    add column event text not null default 'imported',  -- imported, moved or removed
    add column copy bigint,  -- the id that a dead letter got here
    drop constraint imports_pkey,
    add primary key (number, at_ms, kind, store);
create index seqctl_imports_copy on seqctl.imports (copy) where copy is not null;

-- Messages and dead letters that a move has taken from their queues, until their target is known to have them.
create table seqctl.outbox (
    batch text not null,
    id bigint not null,
    target_id text not null,
    target_label text not null,
    taken_at bigint not null,
    queue text not null,
    payload text not null,
    read_ct integer not null,
    created_at bigint not null,
    visible_at bigint,  -- null for a dead letter
    dead_at bigint,
    reason text,
    primary key (batch, id)
);

-- The batches that moves have brought here.
create table seqctl.received (batch text primary key);

-- How many lines of each unfinished `--file` are stored.
create table seqctl.files (digest text primary key, run text not null, stored bigint not null);
