-- Times are microseconds since the epoch. Names are compared as bytes (collate "C"): that is far faster than by
-- locale, and no upgrade of libc can reorder their indexes.

create table seqctl.schema_version (version integer not null);
insert into seqctl.schema_version (version) values (0);

-- A pending job is in one of three states. Only one job of an order key is ever ready, active or detached.
--   new     has an order key, and no worker has looked at it yet
--   parked  waits behind the job that holds its order key
--   ready   may be claimed once run_at has come
create table seqctl.jobs (
    id bigint generated always as identity primary key,
    run_at bigint not null,
    created_at bigint not null,
    claims bigint not null default 0,  -- the fencing token: rises whenever the job changes hands
    priority integer not null default 0,
    attempts integer not null default 0,  -- failures so far
    interruptions integer not null default 0,  -- times in a row that it was lost with its worker
    requires_network integer not null default 1,
    state text collate "C" not null,
    queue text collate "C" not null,
    type text collate "C" not null,
    lease_until bigint,
    expires_at bigint,
    failed_at bigint,
    imported_at bigint,  -- tells a copy from the job of the same id and age in another store
    progress double precision,
    worker text,
    order_key text collate "C",
    dedupe_key text collate "C",
    external_id text,
    overrides text,  -- JSON: retry and timeout options given to enqueue
    last_error text,
    history text,  -- a line for each failed attempt: its time, a space, then JSON
    payload text not null  -- JSON, as text because jsonb refuses \u0000 and rewrites numbers
);

create index seqctl_jobs_ready on seqctl.jobs (queue, type, requires_network, priority desc, run_at, id)
    where state = 'ready';
create index seqctl_jobs_active on seqctl.jobs (type) where state = 'active';
create index seqctl_jobs_resting on seqctl.jobs (state, id) where state = 'failed' or state = 'detached';
create index seqctl_jobs_new on seqctl.jobs (queue, id) where state = 'new';
create index seqctl_jobs_line on seqctl.jobs (queue, order_key, id) where state in ('new', 'parked');
create unique index seqctl_jobs_holder on seqctl.jobs (queue, order_key)
    where order_key is not null and state in ('ready', 'active', 'detached');
create unique index seqctl_jobs_dedupe on seqctl.jobs (queue, dedupe_key)
    where dedupe_key is not null and state <> 'failed';
create index seqctl_jobs_expiry on seqctl.jobs (expires_at)
    where expires_at is not null and state in ('new', 'parked', 'ready');

-- Each type's queue, limits and retry policy, as the worker that started last declared them.
create table seqctl.types (
    type text primary key,
    queue text not null,
    former_queue text,  -- jobs that still arrive there are moved over
    concurrency integer,
    rate_max integer,
    rate_per_ms bigint,
    backoff text not null,  -- JSON: for whoever fails a detached job
    starts text not null default '[]'  -- JSON: the recent starts that count against the rate
);

create table seqctl.pauses (queue text primary key, reason text, until bigint);

-- Message queues that a worker has consumed, so that an emptied queue can be told from a misspelt one.
create table seqctl.queues (queue text primary key);

create table seqctl.workers (
    id text primary key,
    started_at bigint not null,
    heartbeat_at bigint not null,
    draining integer not null default 0,
    report text not null  -- JSON
);

create table seqctl.schedules (
    name text primary key,
    timing text not null,
    action text not null,
    owner text not null,
    next_run_at bigint not null,
    claims bigint not null default 0,
    lease_until bigint,
    last_run_at bigint,
    last_outcome text,
    last_detail text,
    position text  -- JSON: where a sweep goes on
);

-- Rows that an on_exhausted hook took out of "to do", so that requeueing the dead letter can put them back.
create table seqctl.failed_rows (
    relation text not null,
    row_key text not null,
    queue text not null,
    field text not null,
    state text not null,
    requeued integer not null default 0,
    primary key (row_key, relation)
);

-- The jobs and dead letters that an import has seen, by their fingerprints. Exports come in about this order.
create table seqctl.imports (
    number bigint not null,
    at_ms bigint not null,
    kind text collate "C" not null,
    primary key (number, at_ms, kind)
);
