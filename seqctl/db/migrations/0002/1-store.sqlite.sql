-- The same changes as in 1-store.postgres.sql, which explains them.

drop table seqctl_schema_version;
create table seqctl_schema_version (version integer primary key, oldest_compatible integer not null default 2);
insert into seqctl_schema_version (version) values (1);

create table seqctl_store (
    id text primary key,
    last_v1_job_id bigint not null,
    last_v1_message_id bigint not null default 0
);
insert into seqctl_store (id, last_v1_job_id)
select lower(hex(randomblob(8))), coalesce(max(id), 0) from seqctl_jobs;

alter table seqctl_jobs add column edited_at bigint;
alter table seqctl_jobs rename column worker to worker_id;

drop index seqctl_jobs_dedupe;
create unique index seqctl_jobs_dedupe on seqctl_jobs (queue, type, dedupe_key)
    where dedupe_key is not null and state <> 'failed';

drop index seqctl_jobs_line;
create index seqctl_jobs_waiting_for_key on seqctl_jobs (queue, order_key, id) where state in ('new', 'parked');
drop index seqctl_jobs_resting;
create index seqctl_jobs_failed_or_detached on seqctl_jobs (state, id) where state = 'failed' or state = 'detached';

alter table seqctl_imports rename to seqctl_imports_v1;
create table seqctl_imports (
    number bigint not null,
    at_ms bigint not null,
    kind text not null,
    store text not null default '',
    event text not null default 'imported',
    copy bigint,
    primary key (number, at_ms, kind, store)
) without rowid;
insert into seqctl_imports (number, at_ms, kind) select number, at_ms, kind from seqctl_imports_v1;
drop table seqctl_imports_v1;
create index seqctl_imports_copy on seqctl_imports (copy) where copy is not null;

create table seqctl_outbox (
    batch text not null,
    id bigint not null,
    target_id text not null,
    target_label text not null,
    taken_at bigint not null,
    queue text not null,
    payload text not null,
    read_ct integer not null,
    created_at bigint not null,
    visible_at bigint,
    dead_at bigint,
    reason text,
    primary key (batch, id)
);

create table seqctl_received (batch text primary key);

create table seqctl_files (digest text primary key, run text not null, stored bigint not null);
