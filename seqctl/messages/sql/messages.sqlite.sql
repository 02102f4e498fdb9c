-- Here visible_at and created_at are microseconds since the epoch.

-- name: token
read_ct * 100000 + visible_at % 100000

-- name: send_one
insert into seq_queue_messages (queue, payload, visible_at, created_at) values (:queue, :payload, :now + :delay, :now)
returning cast(id as text), 0;

-- name: send
insert into seq_queue_messages (queue, payload, visible_at, created_at)
select :queue, value, :now + :delay, :now from json_each(:payloads)
returning cast(id as text), 0;

-- name: read
update seq_queue_messages
set read_ct = read_ct + (read_ct < :unnoted),
    visible_at = (:now + :visibility) / 4 * 4 - 3 + 2 * (read_ct >= :unnoted)
where id in (
    select id from seq_queue_messages indexed by seq_queue_ready_idx
    where queue = :queue and visible_at <= :now
      and not exists (select 1 from seqctl_pauses p where p.queue = :queue and (p.until is null or p.until > :now))  -- optional
    order by visible_at limit :count)
returning cast(id as text), queue, {token}, cast(payload as blob), read_ct,
          visible_at & 2, created_at;

-- name: delete
delete from seq_queue_messages
where id in (select m.id from json_each(:tokens) t cross join seq_queue_messages m on m.id = cast(t.key as integer)
             where {token} = t.value)
returning cast(id as text);

-- name: release
update seq_queue_messages
set read_ct = read_ct - c.give_back,
    visible_at = case when c.give_back and c.delay_us = 0 and created_at < :now - 2 then created_at else :now + c.delay_us end
                 / 2 * 2
from (select cast(key as integer) as message_id, json_extract(value, '$.token') as token,
             json_extract(value, '$.delay_us') as delay_us, json_extract(value, '$.give_back') as give_back
      from json_each(:changes)) c
where id = c.message_id and c.token in (-1, {token})
returning cast(id as text);

-- name: copy_to_dead
insert into seq_queue_dead (id, queue, payload, read_ct, reason, created_at, dead_at)
select case when exists (select 1 from seq_queue_dead d where d.id = m.id)
            then max((select max(id) from seq_queue_dead), :now) + row_number() over () else m.id end,
       queue, payload, read_ct, json_extract(c.value, '$.reason'), created_at, :now
from json_each(:changes) c cross join seq_queue_messages m on m.id = cast(c.key as integer)
where json_extract(c.value, '$.token') in (-1, {token})
  and not exists (select 1 from seq_queue_dead d where d.id = m.id and d.queue = m.queue and d.payload = m.payload);

-- name: archive
delete from seq_queue_messages where id in (
    select m.id from json_each(:changes) c cross join seq_queue_messages m on m.id = cast(c.key as integer)
    where json_extract(c.value, '$.token') in (-1, {token}))
returning cast(id as text);

-- name: renew
update seq_queue_messages
set visible_at = visible_at + (:now + :visibility - visible_at + 99999) / 100000 * 100000
where (id, {token}) in (select cast(key as integer), value from json_each(:tokens));

-- name: still_held
select cast(id as text) from seq_queue_messages
where (id, {token}) in (select cast(key as integer), value from json_each(:tokens));

-- name: heads
select :now, q.value, (select visible_at from seq_queue_messages m where m.queue = q.value order by m.visible_at limit 1)
from json_each(:queues) q
where not exists (select 1 from seqctl_pauses p where p.queue = q.value and (p.until is null or p.until > :now));
