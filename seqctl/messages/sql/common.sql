-- name: token
cast(read_ct as bigint) * 100000 + {us visible_at} % 100000

-- name: lease
-- Odd, which marks a read. It is 3 modulo 4 when the read before this one was never answered.
{at ({now} + :visibility) / 4 * 4 - 3 + case when read_ct > 0 and {us visible_at} % 2 = 1 then 2 else 0 end}

-- name: unpaused
and {unpaused :queue}

-- name: delete
delete from seq.queue_messages where {fenced $token} returning cast(id as text);

-- name: discard
delete from seq.queue_messages where id {in :ids bigint} returning id;

-- name: release
-- :batch is id -> [token, delay, give the read back, it was lost]. A token of -1 matches any.
update seq.queue_messages
set read_ct = read_ct - {field 2 integer},
    visible_at = {at
        (case when {field 2 integer} = 1 and {field 1 bigint} = 0 and {us created_at} < {now} - 2
              then {us created_at} else {now} + {field 1 bigint} end) / 2 * 2 - {field 3 integer}}
{batch} and {field 0 bigint} in (-1, $token)
returning cast(id as text);

-- name: renew
-- Moves by whole tenths of a second, which keeps the token. It skips a row that is being settled.
update seq.queue_messages
set visible_at = {at {us visible_at} + ({now} + :visibility - {us visible_at} + 99999) / 100000 * 100000}
where {rowid} {among select {rowid} from seq.queue_messages where {fenced $token} {for_update skip locked}};

-- name: still_held
select cast(id as text) from seq.queue_messages where {fenced $token};

-- name: heads
select {now}, q.name, (select {us visible_at} from seq.queue_messages m where m.queue = q.name
                       order by m.visible_at limit 1)
from {rows :queues name text} q
where {unpaused q.name};

-- name: names
with recursive names (queue) as (
    select (select queue from seq.queue_messages order by queue limit 1)
    union all
    select (select m.queue from seq.queue_messages m where m.queue > names.queue order by m.queue limit 1)
    from names where queue is not null
)

-- name: queues
$names select queue from names where queue is not null;

-- name: dead_counts report
select queue, count(*) from seq.queue_dead group by queue;

-- name: stored
cast(id as text), queue, {bytes payload}, read_ct, {us visible_at} - {now}, {us created_at}

-- name: peek
select $stored from seq.queue_messages where queue = :queue order by visible_at limit :limit;

-- name: scan
-- By id, which a read does not change. Each page is a short walk of the primary key, however rare the queue;
-- its last row comes back whatever its queue, to say where the next one starts.
with page as (select * from seq.queue_messages where id > cast(:after as bigint) order by id limit :limit)
select $stored from page where queue = :queue or id = (select max(id) from page) order by page.id;

-- name: restore
insert into seq.queue_messages (queue, payload, read_ct, visible_at, created_at)
select queue, {jsonb payload}, read_ct, {at ({now} + due_in) / 2 * 2}, {at created}
from {rows :messages queue text, payload text, read_ct integer, due_in bigint, created bigint} r
returning {notify 'seqctl_messages', ''};

-- name: dead_columns
id, cast(id as text) as shown, queue, {bytes payload}, reason, {us created_at}, {us dead_at}, read_ct

-- name: dead_in_scope
(cast(:queue as text) is null or queue = cast(:queue as text))

-- name: dead_page
-- Paged like scan.
with page as (select * from seq.queue_dead where id > cast(:after as bigint) order by id limit :limit)
select $dead_columns from page where $dead_in_scope or id = (select max(id) from page) order by id;

-- name: dead_by_id
select $dead_columns from seq.queue_dead where id {in :ids bigint} and $dead_in_scope order by id;

-- name: forget_imports
-- Precedes dead_remove, so that an export can bring the letters back.
delete from seqctl.imports where number {in :ids bigint} and kind = 'dead'
  and at_ms = (select {us dead_at} / 1000 from seq.queue_dead where id = number and $dead_in_scope);

-- name: dead_remove
delete from seq.queue_dead where id {in :ids bigint} and $dead_in_scope returning id;

-- name: dead_edit
update seq.queue_dead set payload = {jsonb {field 0 text}} {batch} returning id;

-- name: spare_id
-- A dead letter that cannot have its message's id takes one past the time, which no sequence will reach.
(select max(id) from (select max(id) as id from seq.queue_dead union all select {now}) ids)

-- name: id_is_taken
-- After someone reset the sequence, or sent a dead letter again under its old id.
exists (select 1 from seq.queue_dead d where d.id = m.id)

-- name: is_dead_already
exists (select 1 from seq.queue_dead d where d.id = m.id and d.queue = m.queue and d.payload = m.payload)

-- name: dead_restore
insert into seq.queue_dead (id, queue, payload, read_ct, reason, created_at, dead_at)
select id, queue, {jsonb payload}, read_ct, reason, {at created}, {at died}
from {rows :letters id bigint, queue text, payload text, read_ct integer, reason text, created bigint, died bigint} r
returning id;

-- name: remember_failed_row
insert into seqctl.failed_rows (relation, row_key, queue, field, state)
values (:relation, :row_key, :queue, :field, :state)
on conflict (row_key, relation) do update set queue = excluded.queue, field = excluded.field, state = excluded.state, requeued = 0
returning 1;

-- name: failed_row_fields report
select distinct queue, field from seqctl.failed_rows;

-- name: mark_requeued
update seqctl.failed_rows set requeued = 1 where row_key {in :keys text} and queue = :queue and field = :field;

-- name: requeued_row
select state from seqctl.failed_rows where row_key = :row_key and relation = :relation and requeued = 1;

-- name: forget_failed_row
delete from seqctl.failed_rows where row_key = :row_key and relation = :relation returning 1;
