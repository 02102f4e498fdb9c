-- Looking at messages and dead letters, and stepping in.
-- Other programs write these tables too, so times are clamped to those that Python can hold.

-- name: discard
delete from seq.queue_messages where id = any(:ids) returning id;

-- name: queue_names
-- Finds each name with one index probe, however long the queues are.
with recursive names (queue) as (
    select (select queue from seq.queue_messages order by queue limit 1)
    union all
    select (select m.queue from seq.queue_messages m where m.queue > names.queue order by m.queue limit 1)
    from names where queue is not null
)

-- name: queues
{queue_names} select queue from names where queue is not null;

-- name: counts report
select queue, count(*) filter (where visible_at > (select timestamptz 'epoch' + :now * interval '1 microsecond')),
       count(*) filter (where visible_at <= (select timestamptz 'epoch' + :now * interval '1 microsecond')),
       :now - (date_part('epoch', least(greatest(min(visible_at), 'epoch'), '9999-12-30')) * 1000000)::bigint
from seq.queue_messages group by queue;

-- name: dead_counts report
select queue, count(*) from seq.queue_dead group by queue;

-- name: message_columns
id::text, queue, convert_to(payload::text, 'UTF8'), read_ct,
(date_part('epoch', least(greatest(visible_at, 'epoch'), '9999-12-30')) * 1000000)::bigint,
(date_part('epoch', least(greatest(created_at, 'epoch'), '9999-12-30')) * 1000000)::bigint, :now

-- name: payload_bytes
-- Bulk work asks for sizes first, and then for as many payloads as fit in memory.
octet_length(payload::text)

-- name: peek_sizes
select id, {payload_bytes} from seq.queue_messages where queue = :queue order by visible_at limit :limit;

-- name: count_ahead
select count(*) from (
    select id, visible_at from seq.queue_messages
    where queue = :queue and visible_at <= (select visible_at from seq.queue_messages where id = :id)
    order by visible_at limit :limit) earlier
where id < :id or visible_at < (select visible_at from seq.queue_messages where id = :id);

-- name: message_sizes
-- By id, which a read does not change. A page is a short walk of the primary key, however rare the queue, so it has
-- the other queues' rows too, with no size.
select id, case when queue = :queue then {payload_bytes} end
from seq.queue_messages where id > cast(:after as bigint) order by id limit :limit;

-- name: message_sizes_by_id
select id, {payload_bytes} from seq.queue_messages where id = any(:ids);

-- name: messages_by_id
select {message_columns} from seq.queue_messages where id = any(:ids);

-- name: dead_columns
id, id::text as shown, queue, convert_to(payload::text, 'UTF8'), reason,
(date_part('epoch', least(greatest(created_at, 'epoch'), '9999-12-30')) * 1000000)::bigint,
(date_part('epoch', least(greatest(dead_at, 'epoch'), '9999-12-30')) * 1000000)::bigint, read_ct

-- name: dead_in_scope
(cast(:queue as text) is null or queue = cast(:queue as text))

-- name: dead_sizes
-- Paged like message_sizes.
select id, case when {dead_in_scope} then {payload_bytes} + coalesce(length(reason), 0) end
from seq.queue_dead where id > cast(:after as bigint) order by id limit :limit;

-- name: dead_sizes_by_id
select id, {payload_bytes} + coalesce(length(reason), 0) from seq.queue_dead
where id = any(:ids) and {dead_in_scope} order by id;

-- name: dead_by_id
select {dead_columns} from seq.queue_dead where id = any(:ids) and {dead_in_scope} order by id;

-- name: newest_dead report
-- No index has dead_at, so this reads what `dead_counts` does. Only the rows that are kept are converted.
select {dead_columns} from (
    select id, queue, 'null' as payload, reason, created_at, dead_at, read_ct
    from seq.queue_dead order by dead_at desc limit :limit) newest
order by dead_at desc;

-- name: dead_remove
delete from seq.queue_dead where id = any(:ids) and {dead_in_scope}
returning id, (date_part('epoch', least(greatest(dead_at, 'epoch'), '9999-12-30')) * 1000000)::bigint;

-- name: dead_edit
-- :payloads is id -> payload. :expected, if it is given, is what the payload must still be.
update seq.queue_dead set payload = (:payloads::jsonb ->> id::text)::jsonb
where id = any(:ids) and (:expected::text is null or convert_to(payload::text, 'UTF8') = decode(:expected::text, 'hex'))
returning id;

-- name: reserve_ids
-- Empty: here `reserved_ids` does both steps.

-- name: reserved_ids
-- Ids for copies of dead letters, from the messages' sequence so that no message will die with one of them.
-- The subquery is scalar, since NOT EXISTS can be planned as a join that reads every dead letter for each batch.
select reserved from (select nextval(pg_get_serial_sequence('seq.queue_messages', 'id')) as reserved
                      from generate_series(1, :count::integer)) ids
where (select 1 from seq.queue_dead where id = reserved) is null order by 1;

-- name: dead_restore
-- :letters is an array of [id, queue, payload, read count, reason, created at, dead at].
insert into seq.queue_dead (id, queue, payload, read_ct, reason, created_at, dead_at)
select (value ->> 0)::bigint, value ->> 1, (value ->> 2)::jsonb, (value ->> 3)::integer, value ->> 4,
       timestamptz 'epoch' + (value ->> 5)::bigint * interval '1 microsecond',
       timestamptz 'epoch' + (value ->> 6)::bigint * interval '1 microsecond'
from jsonb_array_elements(:letters::jsonb)
returning id;

-- name: copy_from_dead
-- Empty: here `requeue` does both steps.

-- name: requeue
-- The delete decides: of two requeues at once, only one gets each row.
with gone as (delete from seq.queue_dead where id = any(:ids) and {dead_in_scope} returning *)
insert into seq.queue_messages (queue, payload, visible_at, created_at)
select coalesce(:to::text, queue), payload,
       timestamptz 'epoch' + interval '1 microsecond' * (
           :now + least((:done + row_number() over (order by id) - 1) * :step::float, :longest)
           + row_number() over (order by id) * :spacing::integer)::bigint,
       timestamptz 'epoch' + :now * interval '1 microsecond'
from gone
returning (select pg_notify('seqctl_messages', '') is null);
