-- What is in force for each job type of each app. jobs/deploys.py decides it.

-- name: types
select type, app, queue, concurrency, rate_max, rate_per_ms, backoff, receipts, keep_result_ms, queues, is_first,
       by_flags, revision, former_app
from seqctl.types order by type, app;

-- name: limits
select concurrency, rate_max, rate_per_ms, starts from seqctl.types where type = :type and app = :app;

-- name: add_type
-- Runs with each worker's declaration. Raising `revision` refuses a decision that was made without knowing of it.
insert into seqctl.types as t (type, app, queue, concurrency, rate_max, rate_per_ms, backoff, receipts, keep_result_ms,
                               queues, by_flags, is_first)
values (:type, :app, :queue, :concurrency, :rate_max, :rate_per_ms, :backoff, :receipts, :keep_result_ms, :queues,
        :by_flags, case when exists (select 1 from seqctl.types where type = :type) then 0 else 1 end)
on conflict (type, app) do update set revision = t.revision + 1;

-- name: update_type
update seqctl.types
set queue = :queue, concurrency = :concurrency, rate_max = :rate_max, rate_per_ms = :rate_per_ms, backoff = :backoff,
    receipts = :receipts, keep_result_ms = :keep_result_ms, queues = :queues, by_flags = :by_flags,
    revision = revision + 1
where type = :type and app = :app and revision = :revision
returning type;

-- name: name_type
-- An app that has been given a name keeps its type's rate window. It does not keep the type's other queues, since
-- another app may have declared those under the name that they shared.
update seqctl.types set app = :app, former_app = app, queues = :queues
where type = :type and app = :former and not exists (select 1 from seqctl.types where type = :type and app = :app);

-- name: remove_type
-- It fails if a worker has declared the type since the record was read.
delete from seqctl.types where type = :type and app = :app and revision = :revision returning type;

-- name: has_keyed_jobs
-- Whether a pending or active job of this type in this queue has an order key or a dedupe key.
select 1
where exists (select 1 from seqctl.jobs
              where queue = :queue and type = :type and dedupe_key is not null and state <> 'failed')
   or exists (select 1 from seqctl.jobs
              where queue = :queue and type || '' = :type and order_key is not null
                and (state in ('ready', 'active', 'detached') or overrun_at is not null))
   or exists (select 1 from seqctl.jobs where queue = :queue and type || '' = :type and state in ('new', 'parked'));

-- name: has_unfinished_jobs
-- Whether a job of this type in this queue is pending or active. Those behind an order key are for has_keyed_jobs.
select 1
where exists (select 1 from seqctl.jobs where state = 'ready' and queue = :queue and type = :type)
   or exists (select 1 from seqctl.jobs where state = 'active' and queue || '' = :queue and type = :type)
   or exists (select 1 from seqctl.jobs
              where (state = 'failed' or state = 'detached') and state between 'detached' and 'detached'
                and queue || '' = :queue and type || '' = :type);
