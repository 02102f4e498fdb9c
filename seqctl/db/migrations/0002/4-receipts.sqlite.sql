-- The same as in 4-receipts.postgres.sql, which explains it.

create index seqctl_jobs_failing on seqctl_jobs ((state = 'failed'), failed_at desc)
    where attempts > 0 or failed_at is not null;
