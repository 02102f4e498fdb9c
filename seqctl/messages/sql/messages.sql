-- Sending, reading and settling messages, in open-sequence's tables.
--
-- Those tables have no room for a fencing token, so a read's token is made of what they do have: the read count, and
-- the last five digits of visible_at in microseconds.
-- :tokens and :changes are JSON objects by id, and :ids has the same ids. A token of -1 matches any.

-- name: token
read_ct * 100000::bigint + date_part('microseconds', visible_at)::bigint % 100000

-- name: send_one
-- This and `send` also run on callers' connections. db/notifications.py explains the lock around pg_notify.
insert into seq.queue_messages (queue, payload, visible_at, created_at)
values (cast(:queue as text), cast(cast(:payload as text) as jsonb),
        timestamptz 'epoch' + (:now + cast(:delay as bigint)) * interval '1 microsecond',
        timestamptz 'epoch' + :now * interval '1 microsecond')
returning cast(id as text),
          case when pg_try_advisory_xact_lock(cast(:notify_lock as integer), hashtext(queue) & 3)
               then pg_notify('seqctl_messages', queue) is null end;

-- name: send
-- :payloads is JSON texts, joined by the byte 0x1E. The index has no id, so times that rise by a microsecond keep a
-- batch in order. A row takes longer than that to insert, so by the commit every one of those times has passed.
insert into seq.queue_messages (queue, payload, visible_at, created_at)
select cast(:queue as text), cast(payload as jsonb),
       timestamptz 'epoch' + (:now + cast(:delay as bigint) + position * cast(:spacing as integer)) * interval '1 microsecond',
       timestamptz 'epoch' + :now * interval '1 microsecond'
from unnest(string_to_array(cast(:payloads as text), chr(30))) with ordinality as message (payload, position)
returning cast(id as text),
          (select pg_notify('seqctl_messages', cast(:queue as text)) is null
           where pg_try_advisory_xact_lock(cast(:notify_lock as integer), hashtext(cast(:queue as text)) & 3));

-- name: read
-- Ordered by visible_at alone, which is all that queue_ready_idx offers. MATERIALIZED, or a nested loop could run the
-- locking scan again and take more than :count. The new visible_at is odd, which marks a read. A message that has had
-- :unnoted reads is only hidden, at a time that is 3 modulo 4. `count_reads` then counts the read along with its note.
with picked as materialized (
    select ctid as place, read_ct >= :unnoted as noted,
           (date_part('epoch', greatest(visible_at, 'epoch')) * 1000000)::bigint as due_at
    from seq.queue_messages
    where queue = :queue and visible_at <= timestamptz 'epoch' + :now * interval '1 microsecond'
      and visible_at >= case when :after::bigint > 0 then timestamptz 'epoch' + :after * interval '1 microsecond' else '-infinity' end
      and not exists (select from seqctl.pauses p where p.queue = :queue and (p.until is null or p.until > :now))  -- optional
    order by visible_at limit :count
    for update skip locked
), leased as (
    select place, noted, due_at, (select (:now + :visibility) / 4 * 4 - 3) as hidden_until from picked
)
update seq.queue_messages m
set read_ct = read_ct + (not noted)::integer,
    visible_at = timestamptz 'epoch' + (hidden_until + 2 * noted::integer) * interval '1 microsecond'
from leased where m.ctid = leased.place
returning id::text, queue, {token},
          convert_to(payload::text, 'UTF8'), read_ct, noted,
          date_part('epoch', created_at), due_at;

-- name: delete
delete from seq.queue_messages
where id = any(:ids)
  and (:tokens::jsonb ->> id::text)::bigint = {token}
returning id::text;

-- name: release
-- The new visible_at is even. A message that is given back with no delay returns to its place in the queue.
update seq.queue_messages m
set (read_ct, visible_at) = (
    select m.read_ct - c.give_back::integer,
           timestamptz 'epoch' + interval '1 microsecond' * (
               case when c.give_back and c.delay_us = 0 and created < :now - 2 then created else :now + c.delay_us end
               / 2 * 2)
    from jsonb_to_record(:changes::jsonb -> m.id::text) as c (delay_us bigint, give_back boolean),
         cast(date_part('epoch', least(greatest(m.created_at, 'epoch'), '9999-12-30')) * 1000000 as bigint) as created)
where id = any(:ids)
  and (:changes::jsonb -> id::text ->> 'token')::bigint
      in (-1, {token})
returning id::text;

-- name: copy_to_dead
-- Empty: here `archive` does both steps.

-- name: archive
-- A dead letter keeps its message's id. That id can be taken, after someone has reset the sequence or sent a dead
-- letter again under its old id; then it gets one above the time in microseconds, which no sequence will reach.
with gone as (
    delete from seq.queue_messages
    where id = any(:ids)
      and (:changes::jsonb -> id::text ->> 'token')::bigint
          in (-1, {token})
    returning *
), kept as (
    insert into seq.queue_dead (id, queue, payload, read_ct, reason, created_at, dead_at)
    select case when exists (select from seq.queue_dead d where d.id = m.id)
                then (select greatest(max(id), :now) from seq.queue_dead) + row_number() over () else id end,
           queue, payload, read_ct, :changes::jsonb -> id::text ->> 'reason', created_at,
           timestamptz 'epoch' + :now * interval '1 microsecond'
    from gone m
    where not exists (select from seq.queue_dead d where d.id = m.id and d.queue = m.queue and d.payload = m.payload)
)
select id::text from gone;

-- name: renew
-- Moves visible_at by whole tenths of a second, which keeps the token. It skips a row that is being settled.
update seq.queue_messages
set visible_at = visible_at + interval '100 ms' * (
    (:now + :visibility - (date_part('epoch', visible_at) * 1000000)::bigint + 99999) / 100000)
where ctid = any(array(
    select ctid from seq.queue_messages
    where id = any(:ids)
      and (:tokens::jsonb ->> id::text)::bigint = {token}
    for update skip locked));

-- name: still_held
select id::text from seq.queue_messages
where id = any(:ids)
  and (:tokens::jsonb ->> id::text)::bigint = {token};

-- name: heads
-- The head scan: the store's time, and the earliest visible_at of each of these queues that is not paused.
select :now, q.name,
       (select (date_part('epoch', least(greatest(visible_at, 'epoch'), '9999-12-30')) * 1000000)::bigint
        from seq.queue_messages m where m.queue = q.name order by m.visible_at limit 1)
from jsonb_array_elements_text(:queues::jsonb) as q (name)
where not exists (select from seqctl.pauses p where p.queue = q.name and (p.until is null or p.until > :now));
