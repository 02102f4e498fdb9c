-- name: ledger_rows
-- Without a WHERE, SQLite would read the ON CONFLICT that follows as part of a join.
select json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'), json_extract(value, '$[3]'),
       :kind, :event
from json_each(:entries) where true

-- name: highest_id
select coalesce(max(seq), 0) from sqlite_sequence where name = replace(:table, '.', '_');
