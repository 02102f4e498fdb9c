-- Notes on messages, which messages/notes.py explains. Parameters are as in messages.sql.

-- name: notes_access
-- Whether this role may read the notes, and change them. No row if the table is not there.
select has_table_privilege(c.oid, 'select'),
       has_table_privilege(c.oid, 'insert') and has_table_privilege(c.oid, 'update') and has_table_privilege(c.oid, 'delete')
from pg_class c join pg_namespace n on n.oid = c.relnamespace
where relname = 'message_notes' and nspname = 'seqctl' and has_schema_privilege(n.oid, 'usage');

-- name: count_reads
-- Counts the reads that `read` left uncounted. Their tokens rise by 100000 - 2.
update seq.queue_messages set read_ct = read_ct + 1, visible_at = visible_at - interval '2 microseconds'
where id = any(:ids) and (:tokens::jsonb ->> id::text)::bigint = {token};

-- name: on_next_read
-- A first read may have no note. If the second is lost, an unanswered first was most likely lost too.
on conflict (id) do update
set read_ct = excluded.read_ct, in_flight = 1, (lost_reads, interruptions) = (
    select n.lost_reads + lost, n.interruptions + lost
    from (select n.in_flight * case when n.read_ct = 2 and n.error is null and n.lost_reads = 0 then 2 else 1 end as lost) newly)
returning cast(id as text), lost_reads, interruptions, error

-- name: note_reads
insert into seqctl.message_notes as n (id, queue, read_ct, in_flight)
select id, queue, read_ct, 1 from seq.queue_messages
where id = any(:ids) and (:tokens::jsonb ->> id::text)::bigint = {token}
{on_next_read};

-- name: note_answers
-- `answers` has the messages that are being released. A release by hand, which matches any token, takes the message
-- from its worker, whose read is then lost.
insert into seqctl.message_notes (id, queue, read_ct, in_flight, lost_reads, interruptions, error, failed_at)
select a.id, a.queue, a.read_ct, 0, coalesce(n.lost_reads + n.in_flight * a.by_hand, 0),
       coalesce((n.interruptions + n.in_flight * a.by_hand) * (1 - a.survived), 0), coalesce(a.error, n.error),
       case when a.error is null then n.failed_at else :now end
from answers a left join seqctl.message_notes n on n.id = a.id
where true
on conflict (id) do update
set read_ct = excluded.read_ct, in_flight = 0, lost_reads = excluded.lost_reads, interruptions = excluded.interruptions,
    error = excluded.error, failed_at = excluded.failed_at
returning id

-- name: note_releases
-- Runs before `release`, and locks the messages so that both find the same tokens.
with answers as (
    select m.id, queue, read_ct - c.give_back::integer as read_ct, (c.token = -1)::integer as by_hand,
           c.survived::integer, c.error
    from seq.queue_messages m,
         jsonb_to_record(:changes::jsonb -> m.id::text) as c (token bigint, give_back boolean, survived boolean, error text)
    where m.id = any(:ids) and read_ct > 0 and c.token in (-1, {token})
    for update of m
) {note_answers};

-- name: forget_notes
-- Of these, the notes whose message has gone, or has had its only read given back.
delete from seqctl.message_notes as n
where id = any(:ids) and coalesce((select m.read_ct from seq.queue_messages m where m.id = n.id), 0) = 0
returning id;

-- name: note_ids
select id from seqctl.message_notes where id > cast(:after as bigint) order by id limit :limit;

-- name: note_columns
cast(id as text), read_ct, in_flight, lost_reads, error, failed_at

-- name: has_message
-- The read count tells a note from that of an earlier message with its id, after someone has reset the sequence.
(select m.read_ct from seq.queue_messages m where m.id = n.id) >= n.read_ct

-- name: notes_by_id
select {note_columns} from seqctl.message_notes n where id = any(:ids) and {has_message};

-- name: retrying_notes
select {note_columns} from seqctl.message_notes n
where queue = :queue and failed_at is not null and in_flight = 0 and {has_message}
order by failed_at desc limit :limit;

-- name: retrying_counts report
select n.queue, count(*) from seqctl.message_notes n join seq.queue_messages m on m.id = n.id and m.read_ct >= n.read_ct
where failed_at is not null and in_flight = 0 group by n.queue;

-- name: store_time
timestamptz 'epoch' + :now * interval '1 microsecond'

-- name: held_counts
-- Of the messages that will be visible soonest, those that were read and have no answer on record.
{queue_names}
select queue, (
    select count(*) from (
        select id, read_ct from seq.queue_messages m where m.queue = names.queue and visible_at > {store_time}
        order by visible_at limit :limit) hidden
    where read_ct > 0
      and (select 1 from seqctl.message_notes n where n.id = hidden.id and n.read_ct = hidden.read_ct and in_flight = 0) is null  -- optional
)
from names where queue is not null;
