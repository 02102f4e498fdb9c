-- This database as the source or the target of a move. messages/moves.py explains the steps.

-- name: movable
-- Unless :in_flight, not one that has been read and not answered. A read leaves visible_at odd, and a release even.
(:in_flight::integer = 1 or read_ct = 0 or visible_at <= timestamptz 'epoch' + :now * interval '1 microsecond'
 or not isfinite(visible_at) or date_part('microseconds', visible_at)::bigint % 2 = 0)

-- name: movable_sizes
select id, {payload_bytes} from seq.queue_messages where queue = :queue and {movable} order by visible_at limit :limit;

-- name: outbox_columns
batch, target_id, target_label, taken_at, id, queue, payload, read_ct, created_at

-- name: counted_reads
-- Of message `m`. Its note stays behind, so the reads that it lost with a worker are taken off, or they would count.
m.read_ct - coalesce((select n.lost_reads + n.in_flight from seqctl.message_notes n
                      where n.id = m.id and n.read_ct <= m.read_ct), 0)

-- name: copy_messages_to_outbox
-- Empty: here `take_messages` does both steps.

-- name: take_messages
-- The delete decides. It checks again that no worker has read the message, and of two moves only one gets each row.
with gone as (delete from seq.queue_messages where id = any(:ids) and {movable} returning *)
insert into seqctl.outbox ({outbox_columns}, visible_at)
select :batch::text, :target_id::text, :target_label::text, :now, id, queue, payload::text, {counted_reads},
       (date_part('epoch', least(greatest(created_at, 'epoch'), '9999-12-30')) * 1000000)::bigint,
       (date_part('epoch', least(greatest(visible_at, 'epoch'), '9999-12-30')) * 1000000)::bigint
from gone m
returning id;

-- name: dead_sizes_in_queues
-- One walk of the primary key serves all the queues, since no index leads to one queue's dead letters.
select id, case when queue = any(:queues) then {payload_bytes} + coalesce(length(reason), 0) end
from seq.queue_dead where id > cast(:after as bigint) order by id limit :limit;

-- name: copy_dead_to_outbox
-- Empty: here `take_dead` does both steps.

-- name: take_dead
with gone as (delete from seq.queue_dead where id = any(:ids) returning *)
insert into seqctl.outbox ({outbox_columns}, dead_at, reason)
select :batch::text, :target_id::text, :target_label::text, :now, id, queue, payload::text, read_ct,
       (date_part('epoch', least(greatest(created_at, 'epoch'), '9999-12-30')) * 1000000)::bigint,
       (date_part('epoch', least(greatest(dead_at, 'epoch'), '9999-12-30')) * 1000000)::bigint, reason
from gone
returning id;

-- name: outbox report
select batch, target_id, target_label, count(*), min(taken_at) from seqctl.outbox
group by batch, target_id, target_label order by min(taken_at);

-- name: outbox_payload
convert_to(payload, 'UTF8')

-- name: load_batch
select id, queue, {outbox_payload}, read_ct, created_at, visible_at, dead_at, reason
from seqctl.outbox where batch = :batch order by id;

-- name: finish_batch
delete from seqctl.outbox where batch = :batch returning id;

-- name: mark_received
-- Returns a row only the first time.
insert into seqctl.received (batch) values (:batch) on conflict do nothing returning batch;

-- name: has_received
select batch from seqctl.received where batch = :batch;

-- name: receive_messages
-- :messages is an array of [queue, payload, read count, visible at, created at].
insert into seq.queue_messages (queue, payload, read_ct, visible_at, created_at)
select value ->> 0, (value ->> 1)::jsonb, (value ->> 2)::integer,
       timestamptz 'epoch' + (value ->> 3)::bigint * interval '1 microsecond',
       timestamptz 'epoch' + (value ->> 4)::bigint * interval '1 microsecond'
from jsonb_array_elements(:messages::jsonb)
returning (select pg_notify('seqctl_messages', '') is null);
