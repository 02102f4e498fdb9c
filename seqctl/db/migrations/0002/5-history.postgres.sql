-- Counts of outcomes and durations. worker/history/counts.py defines the JSON in these tables.

-- One row for each minute, ten minutes and hour in which any attempt ended.
create table seqctl.history (
    width bigint not null,
    at bigint not null,
    counts text not null,
    primary key (width, at)
);

-- What each worker counted in each of the last few seconds, until it is rolled up into seqctl.history.
create table seqctl.history_batches (
    id text primary key,
    at bigint not null,
    counts text not null
);
create index history_batches_at on seqctl.history_batches (at);

-- Some of the attempts of each batch in full, for `seqctl tail`. They are kept for a minute.
create table seqctl.history_samples (
    id text primary key,
    worker_id text not null,
    at bigint not null,
    written_at bigint not null,
    samples text not null
);
create index history_samples_written_at on seqctl.history_samples (written_at);

-- Each worker's release, and its last batch, so that a batch that is sent again is not counted again.
create table seqctl.history_writers (
    worker_id text primary key,
    written_at bigint not null,
    last_batch bigint not null default 0,
    app text,
    release text
);
create index history_writers_written_at on seqctl.history_writers (written_at);

-- Its one row says whose turn it is to roll up, and how each type's latest attempts have gone.
create table seqctl.history_rollup (
    id integer primary key,
    token text not null,
    taken_at bigint not null,
    runs text not null
);
insert into seqctl.history_rollup values (1, '', 0, '[]');

create table seqctl.releases (
    app text not null,
    number bigint not null,
    name text not null,
    at bigint not null,
    again integer not null,  -- 1 for a rollback
    primary key (app, number)
);
create index releases_at on seqctl.releases (at);

-- `seqctl running --stack` asks here, and the worker answers after its next heartbeat.
create table seqctl.stack_requests (
    worker_id text not null,
    id text not null,
    asked_at bigint not null,
    item text,  -- the id of one job, message or tick; null for all
    answer text,  -- JSON
    primary key (worker_id, id)
);

-- When the last three workers that end by themselves (--burst, --drain) left each queue. It shows a cron job's rhythm.
create table seqctl.bursts (
    kind text not null,
    queue text not null,
    last_at bigint not null,
    second_last_at bigint,
    third_last_at bigint,
    primary key (kind, queue)
);
