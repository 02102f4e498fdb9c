-- What each worker's code says about its job types and schedules. See db/declarations.py.
create table seqctl.declarations (
    worker_id text not null,
    kind text not null,  -- jobs or schedules
    name text not null,
    app text not null,
    body text not null,  -- JSON
    declared_at bigint not null,
    primary key (worker_id, kind, name)
);

-- What is in force for each type of each app. It is derived from the declarations, and outlives them.
alter table seqctl.types
    add column app text not null default 'default',
    add column former_app text not null default 'default',  -- the name that its app had before
    add column queues text not null default '[]',  -- JSON: every queue that it has been declared in; unrouted jobs go to the first
    add column is_first integer not null default 1,  -- no other app had declared this type before
    add column by_flags integer not null default 0,  -- its queue is from `worker --type T -q Q`, and not from an app
    add column receipts integer not null default 1,
    add column keep_result_ms bigint,
    add column revision bigint not null default 0,  -- rises with each declaration, so that a stale decision is refused
    drop constraint types_pkey,
    add primary key (type, app);
update seqctl.types set queues = cast(to_json(array_remove(array[queue, former_queue], null)) as text);
alter table seqctl.types drop column former_queue;

-- Set on a job whose producer could not tell its queue: the producer's app. It waits in the queue `default`.
alter table seqctl.jobs add column unrouted_app text;
update seqctl.jobs set unrouted_app = 'default'
where queue = 'default' and state in ('new', 'parked', 'ready')
  and type not in (select type from seqctl.types where queue = 'default');
create index seqctl_jobs_unrouted on seqctl.jobs (type, unrouted_app, id)
    where unrouted_app is not null and state in ('new', 'parked', 'ready');
