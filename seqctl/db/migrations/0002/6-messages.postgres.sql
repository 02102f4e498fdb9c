-- What open-sequence's columns have no room for. See messages/notes.py.
create table seqctl.message_notes (
    id bigint primary key,  -- the message's
    queue text not null,
    read_ct integer not null,  -- the latest read that seqctl knows of
    in_flight integer not null,  -- 1 until that read is answered
    lost_reads integer not null default 0,  -- that were never answered
    interruptions integer not null default 0,  -- the latest of those, in a row
    error text,
    failed_at bigint
);

create index message_notes_failures on seqctl.message_notes (queue, failed_at);
