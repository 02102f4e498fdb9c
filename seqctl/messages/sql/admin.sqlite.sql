-- name: counts report
-- Counts ranges of the index, which SQLite does much faster than it groups.
{queue_names}
select queue,
       (select count(*) from seq_queue_messages m where m.queue = names.queue and visible_at > :now),
       (select count(*) from seq_queue_messages m where m.queue = names.queue and visible_at <= :now),
       :now - (select min(visible_at) from seq_queue_messages m where m.queue = names.queue)
from names where queue is not null;

-- name: message_columns
cast(id as text), queue, cast(payload as blob), read_ct, visible_at, created_at, :now

-- name: payload_bytes
length(cast(payload as blob))

-- name: dead_columns
id, cast(id as text) as shown, queue, cast(payload as blob), reason, created_at, dead_at, read_ct

-- name: dead_remove
delete from seq_queue_dead where id in (select value from json_each(:ids)) and {dead_in_scope} returning id, dead_at;

-- name: dead_edit
update seq_queue_dead set payload = b.new_payload
from (select cast(key as integer) as letter_id, value as new_payload from json_each(:payloads)) b
where id = b.letter_id and (:expected is null or lower(hex(payload)) = :expected)
returning id;

-- name: reserve_ids
-- sqlite_sequence has no key to upsert on, and no row for a table that has never had one. So this replaces by rowid.
insert or replace into sqlite_sequence (rowid, name, seq)
select max(rowid), 'seq_queue_messages', coalesce(max(seq), 0) + :count from sqlite_sequence where name = 'seq_queue_messages';

-- name: reserved_ids
with recursive ids (reserved, place) as (
    select seq - :count + 1, 1 from sqlite_sequence where name = 'seq_queue_messages'
    union all
    select reserved + 1, place + 1 from ids where place < :count
)
select reserved from ids where not exists (select 1 from seq_queue_dead where id = reserved) order by 1;

-- name: dead_restore
insert into seq_queue_dead (id, queue, payload, read_ct, reason, created_at, dead_at)
select json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'), json_extract(value, '$[3]'),
       json_extract(value, '$[4]'), json_extract(value, '$[5]'), json_extract(value, '$[6]')
from json_each(:letters)
returning id;

-- name: copy_from_dead
insert into seq_queue_messages (queue, payload, visible_at, created_at)
select coalesce(:to, queue), payload,
       :now + cast(min((:done + row_number() over (order by id) - 1) * :step, :longest) as integer), :now
from seq_queue_dead where id in (select value from json_each(:ids)) and {dead_in_scope} order by id;

-- name: requeue
delete from seq_queue_dead where id in (select value from json_each(:ids)) and {dead_in_scope} returning id;
