-- The workers that are up, and the message queues that they have consumed.

-- name: heartbeat
insert into seqctl.workers (id, started_at, heartbeat_at, draining, report) values (:id, :now, :now, :draining, :report)
on conflict (id) do update set heartbeat_at = excluded.heartbeat_at, draining = excluded.draining, report = excluded.report;

-- name: leave
delete from seqctl.workers where id = :id;

-- name: forget_lost
delete from seqctl.workers where heartbeat_at < :now - :after;

-- name: workers
select id, started_at, :now - heartbeat_at, draining, report from seqctl.workers;

-- name: remember_queue
insert into seqctl.queues (queue) values (:queue) on conflict do nothing;

-- name: queues
select queue from seqctl.queues;

-- name: note_burst
-- Workers that end within :apart of each other are one burst.
insert into seqctl.bursts as b (kind, queue, last_at) values (:kind, :queue, :now)
on conflict (kind, queue) do update
set last_at = excluded.last_at,
    second_last_at = case when excluded.last_at - b.last_at > :apart then b.last_at else b.second_last_at end,
    third_last_at = case when excluded.last_at - b.last_at > :apart then b.second_last_at else b.third_last_at end;

-- name: bursts
select kind, queue, last_at, (last_at - third_last_at) / 2 from seqctl.bursts where third_last_at is not null;
