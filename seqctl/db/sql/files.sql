-- How far each unfinished `--file` has got.

-- name: begin_file
-- The update changes nothing. It is there so that a run which has begun already is returned.
insert into seqctl.files (digest, run, stored) values (:file, :run, 0)
on conflict (digest) do update set digest = excluded.digest
returning run, stored;

-- name: file_position
select run, stored from seqctl.files where digest = :file;

-- name: advance_file
-- Of two processes at the same line, only one gets a row.
update seqctl.files set stored = stored + :count where digest = :file and run = :run and stored = :stored
returning stored;

-- name: end_file
delete from seqctl.files where digest = :file and run = :run;
