-- name: notes_access
select 1, 1 from sqlite_master where name = 'seqctl_message_notes';

-- name: count_reads
update seq_queue_messages set read_ct = read_ct + 1, visible_at = visible_at - 2
where id in (select m.id from json_each(:tokens) t cross join seq_queue_messages m on m.id = cast(t.key as integer)
             where {token} = t.value);

-- name: note_reads
insert into seqctl_message_notes as n (id, queue, read_ct, in_flight)
select m.id, queue, read_ct, 1 from json_each(:tokens) t cross join seq_queue_messages m on m.id = cast(t.key as integer)
where {token} = t.value
{on_next_read};

-- name: note_releases
with answers as (
    select m.id, queue, read_ct - json_extract(c.value, '$.give_back') as read_ct,
           json_extract(c.value, '$.token') = -1 as by_hand, json_extract(c.value, '$.survived') as survived,
           json_extract(c.value, '$.error') as error
    from json_each(:changes) c cross join seq_queue_messages m on m.id = cast(c.key as integer)
    where read_ct > 0 and json_extract(c.value, '$.token') in (-1, {token})
) {note_answers};

-- name: store_time
:now
