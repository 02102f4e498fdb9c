-- When each release of an app began. See ../history/releases.py.

-- name: note_release
insert into seqctl.history_writers (worker_id, written_at, app, release) values (:worker, :now, :app, :release)
on conflict (worker_id) do update set app = excluded.app, release = excluded.release
returning written_at;

-- name: latest_release
select r.number, r.name, r.at,
       exists (select 1 from seqctl.workers w join seqctl.history_writers h on h.worker_id = w.id
               where w.heartbeat_at >= :now - :lost_after and w.draining = 0 and h.app = r.app and h.release = r.name),
       exists (select 1 from seqctl.releases where app = r.app and name = :release)
from seqctl.releases r where r.app = :app order by r.number desc limit 1;

-- name: mark_release
insert into seqctl.releases (app, number, name, at, again) values (:app, :number, :release, :at, :again)
on conflict do nothing;

-- name: drop_releases
-- The latest few stay whatever their age, so that a return to one of them is known for a rollback.
delete from seqctl.releases where app = :app and number < :number - 20 and at < :now - :age;

-- name: releases
select at, app, name, again from seqctl.releases where at >= :since order by at desc, number desc limit :most;
