-- The ledger: jobs and dead letters that came by import or move, or left by `remove --export`.

-- name: ledger_entries
select store, number, at_ms, event, copy from seqctl.imports where number = any(:numbers) and kind || '' = :kind;

-- name: ledger_origins
select copy, store, number, at_ms from seqctl.imports where copy = any(:copies) and kind || '' = :kind;

-- name: ledger_rows
-- :entries is an array of [store, number, time, copy].
select value ->> 0, (value ->> 1)::bigint, (value ->> 2)::bigint, (value ->> 3)::bigint, :kind::text, :event::text
from jsonb_array_elements(:entries::jsonb)

-- name: enter_in_ledger
-- Returns the entries that it wrote. Unless :overwrite, those are the new ones and those that were 'removed', so of
-- two imports at once only one gets each record.
insert into seqctl.imports as entry (store, number, at_ms, copy, kind, event)
{ledger_rows}
on conflict (number, at_ms, kind, store) do update set event = excluded.event, copy = excluded.copy
where entry.event = 'removed' or cast(:overwrite as integer) = 1
returning store, number, at_ms;

-- name: highest_id
-- The view shows null both for a sequence that is unused and for one that this role may not read.
select coalesce(last_value, 0) from pg_sequences
where schemaname || '.' || sequencename = :table || '_id_seq'
  and (last_value is not null or has_sequence_privilege(:table || '_id_seq', 'select, usage'));
