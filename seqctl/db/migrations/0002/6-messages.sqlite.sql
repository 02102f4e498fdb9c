-- The same changes as in 6-messages.postgres.sql, which explains them.

create table seqctl_message_notes (
    id integer primary key,
    queue text not null,
    read_ct integer not null,
    in_flight integer not null,
    lost_reads integer not null default 0,
    interruptions integer not null default 0,
    error text,
    failed_at integer
);

create index seqctl_message_notes_failures on seqctl_message_notes (queue, failed_at);
