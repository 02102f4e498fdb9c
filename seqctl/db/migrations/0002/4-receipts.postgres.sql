-- From this version on, failed_at is the time of a job's last failure, whether or not it will be retried.
create index seqctl_jobs_failing on seqctl.jobs ((state = 'failed'), failed_at desc nulls last)
    where attempts > 0 or failed_at is not null;
