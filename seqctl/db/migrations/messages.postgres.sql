-- open-sequence's own layout, so that either program can use these tables.

create table seq.queue_messages (
    id bigserial primary key,
    queue varchar(32) not null,
    payload jsonb not null,
    visible_at timestamptz not null default now(),
    read_ct integer not null default 0,
    created_at timestamptz not null default now()
);

create index queue_ready_idx on seq.queue_messages (queue, visible_at);

create table if not exists seq.queue_dead (
    id bigint primary key,
    queue varchar(32) not null,
    payload jsonb not null,
    read_ct integer not null,
    reason text,
    created_at timestamptz not null,
    dead_at timestamptz not null default now()
);
