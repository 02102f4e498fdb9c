-- name: now
select {now};

-- name: version
select version from seqctl.schema_version;

-- name: pause
insert into seqctl.pauses (queue, reason, until) values (:queue, :reason, {now} + cast(:length as bigint))
on conflict (queue) do update set reason = excluded.reason, until = excluded.until;

-- name: resume
delete from seqctl.pauses where queue = :queue
returning until is null or until > {now}, {notify 'seqctl_jobs', ''}, {notify 'seqctl_messages', ''};

-- name: pauses
select queue, reason, until from seqctl.pauses where until is null or until > {now};

-- name: imported
-- Remembers what was imported, so that importing a file twice doubles nothing.
insert into seqctl.imports (kind, at_ms, number)
select cast(:kind as text), at_ms, number from {rows :fingerprints at_ms bigint, number bigint} r where true
on conflict do nothing
returning at_ms, number;
