-- The same changes as in 5-history.postgres.sql, which explains them.

create table seqctl_history (
    width bigint not null,
    at bigint not null,
    counts text not null,
    primary key (width, at)
);

create table seqctl_history_batches (
    id text primary key,
    at bigint not null,
    counts text not null
);
create index seqctl_history_batches_at on seqctl_history_batches (at);

create table seqctl_history_samples (
    id text primary key,
    worker_id text not null,
    at bigint not null,
    written_at bigint not null,
    samples text not null
);
create index seqctl_history_samples_written_at on seqctl_history_samples (written_at);

create table seqctl_history_writers (
    worker_id text primary key,
    written_at bigint not null,
    last_batch bigint not null default 0,
    app text,
    release text
);
create index seqctl_history_writers_written_at on seqctl_history_writers (written_at);

create table seqctl_history_rollup (
    id integer primary key,
    token text not null,
    taken_at bigint not null,
    runs text not null
);
insert into seqctl_history_rollup values (1, '', 0, '[]');

create table seqctl_releases (
    app text not null,
    number bigint not null,
    name text not null,
    at bigint not null,
    again integer not null,
    primary key (app, number)
);
create index seqctl_releases_at on seqctl_releases (at);

create table seqctl_stack_requests (
    worker_id text not null,
    id text not null,
    asked_at bigint not null,
    item text,
    answer text,
    primary key (worker_id, id)
);

create table seqctl_bursts (
    kind text not null,
    queue text not null,
    last_at bigint not null,
    second_last_at bigint,
    third_last_at bigint,
    primary key (kind, queue)
);
