-- The same changes as in 2-declarations.postgres.sql, which explains them.

create table seqctl_declarations (
    worker_id text not null,
    kind text not null,
    name text not null,
    app text not null,
    body text not null,
    declared_at bigint not null,
    primary key (worker_id, kind, name)
);

alter table seqctl_types rename to seqctl_types_v1;
create table seqctl_types (
    type text not null,
    queue text not null,
    concurrency integer,
    rate_max integer,
    rate_per_ms bigint,
    backoff text not null,
    starts text not null default '[]',
    app text not null default 'default',
    former_app text not null default 'default',
    queues text not null default '[]',
    is_first integer not null default 1,
    by_flags integer not null default 0,
    receipts integer not null default 1,
    keep_result_ms bigint,
    revision bigint not null default 0,
    primary key (type, app)
);
insert into seqctl_types (type, queue, concurrency, rate_max, rate_per_ms, backoff, starts, queues)
select type, queue, concurrency, rate_max, rate_per_ms, backoff, starts,
       case when former_queue is null then json_array(queue) else json_array(queue, former_queue) end
from seqctl_types_v1;
drop table seqctl_types_v1;

alter table seqctl_jobs add column unrouted_app text;
update seqctl_jobs set unrouted_app = 'default'
where queue = 'default' and state in ('new', 'parked', 'ready')
  and type not in (select type from seqctl_types where queue = 'default');
create index seqctl_jobs_unrouted on seqctl_jobs (type, unrouted_app, id)
    where unrouted_app is not null and state in ('new', 'parked', 'ready');
