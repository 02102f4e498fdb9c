-- The columns that Postgres has, with times as microseconds since the epoch.

create table seq_queue_messages (
    id integer primary key autoincrement,
    queue text not null,
    payload text not null,
    visible_at integer not null default (strftime('%s') * 1000000),
    read_ct integer not null default 0,
    created_at integer not null default (strftime('%s') * 1000000)
);

create index seq_queue_ready_idx on seq_queue_messages (queue, visible_at);

create table seq_queue_dead (
    id integer primary key,
    queue text not null,
    payload text not null,
    read_ct integer not null,
    reason text,
    created_at integer not null,
    dead_at integer not null
);
