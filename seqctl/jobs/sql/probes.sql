-- name: any_pending
-- Whether a queue has a pending job. It reads one entry from each of two indexes, however large the table is.
select 1
where exists (select 1 from seqctl.jobs {using seqctl_jobs_ready} where state = 'ready' and queue = :queue)
   or exists (select 1 from seqctl.jobs {using seqctl_jobs_line} where state in ('new', 'parked') and queue = :queue);
