-- Rows that an on_exhausted hook took out of "to do", so that requeueing their dead letter can put them back.

-- name: remember_failed_row
insert into seqctl.failed_rows (relation, row_key, queue, field, state)
values (:relation, :row_key, :queue, :field, :state)
on conflict (row_key, relation) do update set queue = excluded.queue, field = excluded.field, state = excluded.state, requeued = 0
returning 1;

-- name: failed_row_fields report
select distinct queue, field from seqctl.failed_rows;

-- name: mark_requeued
update seqctl.failed_rows set requeued = 1 where row_key = any(:keys) and queue = :queue and field = :field;

-- name: requeued_row
select state from seqctl.failed_rows where row_key = :row_key and relation = :relation and requeued = 1;

-- name: forget_failed_row
delete from seqctl.failed_rows where row_key = :row_key and relation = :relation returning 1;

-- The statements below are about the user's own table. {table}, {column}, {is_todo} and {set_todo} come from `Row`.
-- Columns are qualified, because SQLite reads a quoted name that is no column as a string.

-- name: key_matches
= :key

-- name: lock_row
select {is_todo}, t.* from {table} as t where t.{column} {key_matches} for no key update skip locked;

-- name: row_exists
select 1 from {table} as t where t.{column} {key_matches};

-- name: reopen_row
update {table} as t set {set_todo} where t.{column} {key_matches};
