-- name: lost_jobs
select id, claims, coalesce((select w.draining from seqctl_workers w where w.id = j.worker_id), 0)
from seqctl_jobs j indexed by seqctl_jobs_active
where state = 'active' and lease_until <= :now
  and (queue in (select value from json_each(:queues)) or type in (select value from json_each(:types)))
limit 500;

-- name: take_over
update seqctl_jobs set claims = -claims
where (id, claims) in (select cast(key as integer), value from json_each(:tokens)) and lease_until <= :now;

-- name: expired_jobs
select id from seqctl_jobs indexed by seqctl_jobs_expiry
where expires_at is not null and state in ('new', 'parked', 'ready') and expires_at <= :now
  and queue in (select value from json_each(:queues))
order by expires_at limit 500;
