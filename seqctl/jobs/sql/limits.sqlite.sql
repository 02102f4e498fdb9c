-- name: lock_limits
select type, app, concurrency, rate_max, rate_per_ms, starts from seqctl_types t
where type in (select value from json_each(:types)) and {of_our_app};

-- name: count_active
select type, {app_of_holder}, running
from (select type, worker_id, count(*) as running from seqctl_jobs indexed by seqctl_jobs_active
      where (state = 'active' or overrun_at is not null) and type in (select value from json_each(:types)) group by type, worker_id) j;
