-- From this version on, failed_at is the time of a job's last failure, whether or not it will be retried.
create index seqctl_jobs_failing on seqctl.jobs ((state = 'failed'), failed_at desc nulls last)
    where attempts > 0 or failed_at is not null;

alter table seqctl.jobs add column started_at bigint;  -- when a worker last claimed it

-- What is left of finished jobs. One row has the jobs of a batch that share a block of 64 ids, so that a batch writes
-- few rows, and a lookup by id reads at most 64 however the batches interleave.
create table seqctl.receipts (
    number bigint primary key,  -- rises by one for each job, so that the newest million are found without counting
    block bigint not null,  -- id / 64
    finished_at bigint not null,
    outcome text collate "C" not null,  -- completed, removed or expired
    queue text collate "C" not null,
    types text[] not null,  -- an element for each job, or only one if they all have that type
    worker_id text,
    process text,  -- the host and pid of the worker that wrote it, which the registry soon forgets
    -- An element for each job. The two ages are the time from then until finished_at.
    ids bigint[] not null,
    failures integer[] not null,
    created_ago bigint[] not null,
    started_ago bigint[] not null
) with (toast_tuple_target = 4096, autovacuum_vacuum_scale_factor = 0.05);
create index seqctl_receipts_block on seqctl.receipts (block);

-- Public, so that a worker needs no more than its grants on tables. Without USAGE on the schema, it is out of reach.
create sequence seqctl.receipt_numbers owned by seqctl.receipts.number;
grant usage on sequence seqctl.receipt_numbers to public;

-- The finished jobs of types that have keep_result_ms. Each row is whole, since it may outlast the job's receipt.
create table seqctl.results (
    id bigint primary key,
    kept_until bigint not null,
    finished_at bigint not null,
    created_at bigint not null,
    started_at bigint,
    failures integer not null,
    outcome text collate "C" not null,
    queue text collate "C" not null,
    type text collate "C" not null,
    worker_id text,
    process text,
    result_error text,  -- why what the handler returned could not be kept
    result text,  -- JSON
    payload text not null
) with (autovacuum_vacuum_scale_factor = 0.05);
create index seqctl_results_expiry on seqctl.results (kept_until);
