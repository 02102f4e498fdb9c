-- name: lock_limits
select type, concurrency, rate_max, rate_per_ms, starts from seqctl_types
where type in (select value from json_each(:types));

-- name: count_active
select type, count(*) from seqctl_jobs indexed by seqctl_jobs_active
where state = 'active' and type in (select value from json_each(:types)) group by type;
