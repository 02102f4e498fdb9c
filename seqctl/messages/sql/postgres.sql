-- name: send
-- Rising times keep a batch in order, since the index has no id. A row takes over a microsecond to insert,
-- so by the commit every one of those times has passed.
insert into seq.queue_messages (queue, payload, visible_at, created_at)
select cast(:queue as text), {jsonb line},
       {at {now} + cast(:delay as bigint) + case when cast(:now as bigint) is null then n else 0 end}, {at {now}}
from {lines :payloads} l
returning cast(id as text), {notify 'seqctl_messages', cast(:queue as text)};

-- name: read
-- Ordered by visible_at alone, which is all that queue_ready_idx offers.
-- MATERIALIZED, or a nested loop could run the locking scan again and take more than :count.
with picked as materialized (
    select ctid as place, {us visible_at} as due from seq.queue_messages
    where queue = :queue and visible_at <= {at {now}} $unpaused
      and visible_at >= case when cast(:after as bigint) > 0 then {at :after} else '-infinity' end
    order by visible_at limit :count
    for update skip locked
)
update seq.queue_messages m set read_ct = read_ct + 1, visible_at = $lease
from picked where m.ctid = picked.place
returning cast(id as text), queue, $token, {bytes payload}, read_ct, {us visible_at} & 2, due;

-- name: copy_to_dead
-- name: archive
-- :batch is id -> [token, reason].
with gone as (
    delete from seq.queue_messages {batch} and {field 0 bigint} in (-1, $token) returning *
), kept as (
    insert into seq.queue_dead (id, queue, payload, read_ct, reason, created_at, dead_at)
    select case when $id_is_taken then $spare_id + row_number() over () else id end,
           queue, payload, read_ct, {field 1 text}, created_at, {at {now}}
    from gone m where not $is_dead_already
)
select cast(id as text) from gone;

-- name: counts report
select queue, count(*) filter (where visible_at > (select {at {now}})),
       count(*) filter (where visible_at <= (select {at {now}})),
       {now} - {us min(visible_at)}
from seq.queue_messages group by queue;

-- name: copy_from_dead
-- name: requeue
-- The delete decides: of two requeues at once, only one gets each row.
with gone as (delete from seq.queue_dead where id {in :ids bigint} and $dead_in_scope returning *)
insert into seq.queue_messages (queue, payload, visible_at, created_at)
select coalesce(cast(:to as text), queue), payload,
       {at {now} + least((:done + row_number() over (order by id) - 1) * cast(:step as double precision), :longest)
           + case when cast(:now as bigint) is null then row_number() over (order by id) else 0 end},
       {at {now}}
from gone
returning {notify 'seqctl_messages', ''};
