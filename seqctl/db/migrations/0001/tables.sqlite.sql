-- The same tables as in tables.postgres.sql, which explains them.

create table seqctl_schema_version (version integer not null);
insert into seqctl_schema_version (version) values (0);

create table seqctl_jobs (
    id integer primary key autoincrement,
    run_at bigint not null,
    created_at bigint not null,
    claims bigint not null default 0,
    priority integer not null default 0,
    attempts integer not null default 0,
    interruptions integer not null default 0,
    requires_network integer not null default 1,
    state text not null,
    queue text not null,
    type text not null,
    lease_until bigint,
    expires_at bigint,
    failed_at bigint,
    imported_at bigint,
    progress double precision,
    worker text,
    order_key text,
    dedupe_key text,
    external_id text,
    overrides text,
    last_error text,
    history text,
    payload text not null
);

create index seqctl_jobs_ready on seqctl_jobs (queue, type, requires_network, priority desc, run_at, id)
    where state = 'ready';
create index seqctl_jobs_active on seqctl_jobs (type) where state = 'active';
create index seqctl_jobs_resting on seqctl_jobs (state, id) where state = 'failed' or state = 'detached';
create index seqctl_jobs_new on seqctl_jobs (queue, id) where state = 'new';
create index seqctl_jobs_line on seqctl_jobs (queue, order_key, id) where state in ('new', 'parked');
create unique index seqctl_jobs_holder on seqctl_jobs (queue, order_key)
    where order_key is not null and state in ('ready', 'active', 'detached');
create unique index seqctl_jobs_dedupe on seqctl_jobs (queue, dedupe_key)
    where dedupe_key is not null and state <> 'failed';
create index seqctl_jobs_expiry on seqctl_jobs (expires_at)
    where expires_at is not null and state in ('new', 'parked', 'ready');

create table seqctl_types (
    type text primary key,
    queue text not null,
    former_queue text,
    concurrency integer,
    rate_max integer,
    rate_per_ms bigint,
    backoff text not null,
    starts text not null default '[]'
);

create table seqctl_pauses (queue text primary key, reason text, until bigint);

create table seqctl_queues (queue text primary key);

create table seqctl_workers (
    id text primary key,
    started_at bigint not null,
    heartbeat_at bigint not null,
    draining integer not null default 0,
    report text not null
);

create table seqctl_schedules (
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
    position text
);

create table seqctl_failed_rows (
    relation text not null,
    row_key text not null,
    queue text not null,
    field text not null,
    state text not null,
    requeued integer not null default 0,
    primary key (row_key, relation)
);

create table seqctl_imports (
    number bigint not null,
    at_ms bigint not null,
    kind text not null,
    primary key (number, at_ms, kind)
);
