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
