-- Counts of outcomes over time. See ../history/__init__.py.

-- name: unseen_batch
not exists (select 1 from seqctl.history_writers where worker_id = :worker and last_batch >= :number)

-- name: add_batch
insert into seqctl.history_batches (id, at, counts)
select :id, :now - :age, :counts where {unseen_batch}
on conflict do nothing;

-- name: add_samples
insert into seqctl.history_samples (id, worker_id, at, written_at, samples)
select :id, :worker, :now - :age, :now, :samples where {unseen_batch}
on conflict do nothing;

-- name: note_batch
insert into seqctl.history_writers as w (worker_id, written_at, last_batch) values (:worker, :now, :number)
on conflict (worker_id) do update set written_at = excluded.written_at, last_batch = excluded.last_batch
where w.last_batch < excluded.last_batch;

-- name: rollup_is_due
select 1 from seqctl.history_rollup
where id = 1 and abs(:now - taken_at) >= :every
  and ((select min(at) from seqctl.history_batches) < :now - :batch_age
       or (select min(written_at) from seqctl.history_samples) < :now - :sample_age);

-- name: take_rollup
update seqctl.history_rollup set token = :token, taken_at = :now
where id = 1 and abs(:now - taken_at) >= :every
returning 1;

-- name: rollup_state
select :now, runs from seqctl.history_rollup where id = 1 and token = :token;

-- name: old_batches
select id, at, counts from seqctl.history_batches where at < :now - :age order by at limit :most;

-- name: buckets_at
select at, counts from seqctl.history where width = :width and at = any(:times);

-- name: save_runs
-- This comes first. It locks the row, so that no other worker takes a turn before the commit.
update seqctl.history_rollup set runs = :runs, taken_at = :now where id = 1 and token = :token returning 1;

-- name: our_turn
exists (select 1 from seqctl.history_rollup where id = 1 and token = :token)

-- name: save_bucket
insert into seqctl.history (width, at, counts) select :width, :at, :counts where {our_turn}
on conflict (width, at) do update set counts = excluded.counts;

-- name: drop_batches
delete from seqctl.history_batches where id = any(:ids) and {our_turn};

-- name: drop_buckets
delete from seqctl.history where width = :width and {our_turn} and at in (
    select at from seqctl.history where width = :width and at < :now - :age order by at limit 50
);

-- name: drop_samples
delete from seqctl.history_samples where {our_turn} and id in (
    select id from seqctl.history_samples where written_at < :now - :age order by written_at limit 2000
);

-- name: drop_writers
delete from seqctl.history_writers where {our_turn} and worker_id in (
    select worker_id from seqctl.history_writers where written_at < :now - :age order by written_at limit 500
) and worker_id not in (select id from seqctl.workers);

-- name: recent
-- One statement, so that a rollup cannot come between its parts. A width of 0 is a batch, and -1 the runs.
select -1, :now, runs from seqctl.history_rollup where id = 1
union all
select 0, at, counts from seqctl.history_batches where at > :now - :day
union all
select width, at, counts from seqctl.history where width = :minute and at > :now - :five_minutes - :minute
union all
select width, at, counts from seqctl.history where width = :ten_minutes and at > :now - :hour - :ten_minutes
union all
select width, at, counts from seqctl.history where width = :hour and at > :now - :day - :hour;

-- name: history report
select at, counts from seqctl.history where width = :width and at >= :since and at < :split
union all
select at, counts from seqctl.history where width = :minute and at >= :split and at < :until
union all
select at, counts from seqctl.history_batches where at >= :since and at < :until;

-- name: sample_ids
select id from seqctl.history_samples where written_at >= :since;

-- name: samples
select worker_id, at, samples from seqctl.history_samples where id = any(:ids);
