-- name: send
insert into seq.queue_messages (queue, payload, visible_at, created_at)
select :queue, line, {now} + :delay, {now} from {lines :payloads}
returning cast(id as text);

-- name: read
update seq.queue_messages set read_ct = read_ct + 1, visible_at = $lease
where id in (
    select id from seq.queue_messages {using seq_queue_ready_idx}
    where queue = :queue and visible_at <= {now} $unpaused
    order by visible_at limit :count
)
returning cast(id as text), queue, $token, {bytes payload}, read_ct, visible_at & 2, 0;

-- name: copy_to_dead
insert into seq.queue_dead (id, queue, payload, read_ct, reason, created_at, dead_at)
select case when $id_is_taken then $spare_id + row_number() over () else m.id end,
       queue, payload, read_ct, json_extract(b.value, '$[1]'), created_at, {now}
from json_each(:batch) b cross join seq.queue_messages m on m.id = cast(b.key as integer)
where json_extract(b.value, '$[0]') in (-1, $token) and not $is_dead_already;

-- name: archive
delete from seq.queue_messages where id in (
    select m.id from json_each(:batch) b cross join seq.queue_messages m on m.id = cast(b.key as integer)
    where json_extract(b.value, '$[0]') in (-1, $token)
)
returning cast(id as text);

-- name: counts report
-- Ranges of the index, which SQLite counts much faster than it groups.
$names
select queue,
       (select count(*) from seq.queue_messages m where m.queue = names.queue and visible_at > {now}),
       (select count(*) from seq.queue_messages m where m.queue = names.queue and visible_at <= {now}),
       {now} - (select min(visible_at) from seq.queue_messages m where m.queue = names.queue)
from names where queue is not null;

-- name: copy_from_dead
insert into seq.queue_messages (queue, payload, visible_at, created_at)
select coalesce(:to, queue), payload,
       {now} + cast(min((:done + row_number() over (order by id) - 1) * :step, :longest) as integer), {now}
from seq.queue_dead where id {in :ids bigint} and $dead_in_scope order by id;

-- name: requeue
$dead_remove
