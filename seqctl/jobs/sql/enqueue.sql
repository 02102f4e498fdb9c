-- Storing jobs. These also run on callers' connections, whose libraries need every parameter cast.
--
-- A producer need not know a type's queue, since workers record it in seqctl.types. Producers take no lock on an
-- order key, so a long transaction holds up nobody. db/notifications.py explains the lock around pg_notify.

-- name: queue_of_job
-- The queue that the workers of :app have put in force, or else :queue. Without :app, :queue is final. With neither, the job
-- is for the other app that has this type, and the answer is '' if two of those differ. Null means that nobody knows yet.
--
-- The lookups come first so that they stay in the plan even when :queue is final. Otherwise Postgres finds a custom plan
-- cheaper than the generic one, and plans every call anew.
coalesce((select t.queue from seqctl.types t where t.type = cast(:type as text) and t.app = cast(:app as text)),
         (select case when min(t.queue) < max(t.queue) then '' else min(t.queue) end from seqctl.types t
          where t.type = cast(:type as text) and cast(:queue as text) is null),
         cast(:queue as text))

-- name: enqueue_plain
-- The usual job: its producer knows a queue, and it has no keys, ttl or overrides. Leaving those out matters to a busy
-- application, which pays for each parameter and lookup inside its own transactions.
insert into seqctl.jobs (queue, type, priority, requires_network, run_at, created_at, state, payload)
values (coalesce(
            (select queue from seqctl.types where type = cast(:type as text) and app = cast(:app as text)),  -- optional
            cast(:queue as text), ''),
        cast(:type as text), cast(:priority as integer), cast(:requires_network as integer),
        :now + cast(:delay as bigint), :now, 'ready', cast(:payload as text))
returning cast(id as text), queue,
          case when pg_try_advisory_xact_lock(cast(:notify_lock as integer), hashtext(queue) & 3)
               then pg_notify('seqctl_jobs', cast(:hint as text) || queue) is null end;

-- name: enqueue_one
-- It stores nothing if the queue is in doubt, or a job has the dedupe key. The ON CONFLICT is only for such a key.
with route as materialized (select {queue_of_job} as queue)
insert into seqctl.jobs (queue, unrouted_app, type, priority, requires_network, run_at, created_at, expires_at, overrides,
                         state, order_key, dedupe_key, payload)
select coalesce(queue, 'default'), case when queue is null then cast(:app as text) end,
       cast(:type as text), cast(:priority as integer), cast(:requires_network as integer),
       :now + cast(:delay as bigint), :now, :now + cast(:ttl as bigint), cast(:overrides as text),
       cast(:state as text), cast(:order_key as text), cast(:dedupe_key as text), cast(:payload as text)
from route where queue is distinct from ''
on conflict (queue, type, dedupe_key) where dedupe_key is not null and state <> 'failed' do nothing  -- optional
returning cast(id as text), queue,
          case when pg_try_advisory_xact_lock(cast(:notify_lock as integer), hashtext(queue) & 3)
               then pg_notify('seqctl_jobs', cast(:hint as text) || queue) is null end;

-- name: enqueue_many
-- :payloads is JSON texts, joined by the byte 0x1E. :keys is null, or has a {state, order_key} for each of them.
with found as materialized (select {queue_of_job} as queue),
     route as (select coalesce(queue, 'default') as queue, case when queue is null then cast(:app as text) end as app
               from found)
insert into seqctl.jobs (queue, unrouted_app, type, priority, requires_network, run_at, created_at, expires_at, overrides,
                         state, order_key, payload)
select (select queue from route), (select app from route),
       cast(:type as text), cast(:priority as integer), cast(:requires_network as integer),
       :now + cast(:delay as bigint), :now, :now + cast(:ttl as bigint), cast(:overrides as text),
       coalesce(job.state, 'ready'), job.order_key, job.payload
from rows from (unnest(string_to_array(cast(:payloads as text), chr(30))),
                jsonb_to_recordset(cast(:keys as jsonb)) as (state text, order_key text))
     as job (payload, state, order_key)
where (select queue from route) <> ''
returning cast(id as text), queue,
          (select pg_notify('seqctl_jobs', cast(:hint as text) || route.queue) is null from route
           where pg_try_advisory_xact_lock(cast(:notify_lock as integer), hashtext(route.queue) & 3));

-- name: apps_in_doubt
-- The apps that declare a type, with their queues, if the producer cannot choose between them.
select app, queue from seqctl.types where type = cast(:type as text) and {queue_of_job} = '' order by app;

-- name: find_duplicate
-- The job that holds a dedupe key, its token, and whether it must give the key up: because its ttl has ended, or
-- because it is the running job :running_id, whose command is the caller.
select cast(id as text), claims,
       case when state in ('new', 'parked', 'ready') and expires_at <= :now then 1
            when state = 'active' and cast(id as text) = cast(:running_id as text) then 1 else 0 end
from seqctl.jobs
where queue = coalesce({queue_of_job}, 'default')
  and type = cast(:type as text) and dedupe_key = cast(:dedupe_key as text) and state <> 'failed';

-- name: free_dedupe_key
-- Takes the key from a job that cannot stand in for a new one: it has expired and waits to be deleted, or its own
-- handler is enqueueing its successor.
update seqctl.jobs set dedupe_key = null where id = cast(:id as bigint) and claims = cast(:token as bigint) returning id;

-- name: give_up_dedupe_key
-- The same for a running job, on its worker's connection. In the handler's own transaction it would lock the job's row
-- until the commit, and meanwhile the lease could not be renewed.
update seqctl.jobs set dedupe_key = null where id = :id and claims = :token returning id;
