-- What workers declare. A declaration is live for as long as its worker's heartbeat is, and it may come before the
-- first heartbeat.

-- name: declare
insert into seqctl.declarations (worker_id, kind, name, app, body, declared_at)
values (:worker, :kind, :name, :app, :body, :now)
on conflict (worker_id, kind, name) do update set app = excluded.app, body = excluded.body;

-- name: withdraw
delete from seqctl.declarations where worker_id = :worker;

-- name: forget_declarations
delete from seqctl.declarations
where declared_at < :now - :after and worker_id not in (select id from seqctl.workers);

-- name: rename_app
update seqctl.declarations set app = :app where kind = :kind and name = :name and app = :former;

-- name: heartbeats
select id, heartbeat_at, draining from seqctl.workers;

-- name: live_declarations
select d.app, d.name, d.body, d.worker_id, d.declared_at, coalesce(w.draining, 0)
from seqctl.declarations d left join seqctl.workers w on w.id = d.worker_id
where d.kind = :kind and (coalesce(w.heartbeat_at, d.declared_at) >= :heard_since or d.worker_id = :worker)
order by d.declared_at, d.worker_id;
