-- The same as in 4-receipts.postgres.sql, which explains it.

create index seqctl_jobs_failing on seqctl_jobs ((state = 'failed'), failed_at desc)
    where attempts > 0 or failed_at is not null;

alter table seqctl_jobs add column started_at bigint;

create table seqctl_receipts (
    number integer primary key,
    block bigint not null,
    finished_at bigint not null,
    outcome text not null,
    queue text not null,
    worker_id text,
    process text,
    -- JSON arrays.
    types text not null,
    ids text not null,
    failures text not null,
    created_ago text not null,
    started_ago text not null
);
create index seqctl_receipts_block on seqctl_receipts (block);

create table seqctl_results (
    id integer primary key,
    kept_until bigint not null,
    finished_at bigint not null,
    created_at bigint not null,
    started_at bigint,
    failures integer not null,
    outcome text not null,
    queue text not null,
    type text not null,
    worker_id text,
    process text,
    result_error text,
    result text,
    payload text not null
);
create index seqctl_results_expiry on seqctl_results (kept_until);
