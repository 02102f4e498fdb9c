-- name: movable
(:in_flight or read_ct = 0 or visible_at <= :now or visible_at % 2 = 0)

-- name: copy_messages_to_outbox
insert into seqctl_outbox ({outbox_columns}, visible_at)
select :batch, :target_id, :target_label, :now, id, queue, payload, {counted_reads}, created_at, visible_at
from seq_queue_messages m where id in (select value from json_each(:ids)) and {movable};

-- name: take_messages
delete from seq_queue_messages where id in (select id from seqctl_outbox where batch = :batch) returning id;

-- name: copy_dead_to_outbox
insert into seqctl_outbox ({outbox_columns}, dead_at, reason)
select :batch, :target_id, :target_label, :now, id, queue, payload, read_ct, created_at, dead_at, reason
from seq_queue_dead where id in (select value from json_each(:ids));

-- name: take_dead
delete from seq_queue_dead where id in (select id from seqctl_outbox where batch = :batch) returning id;

-- name: outbox_payload
cast(payload as blob)

-- name: receive_messages
insert into seq_queue_messages (queue, payload, read_ct, visible_at, created_at)
select json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
       json_extract(value, '$[3]'), json_extract(value, '$[4]')
from json_each(:messages);
