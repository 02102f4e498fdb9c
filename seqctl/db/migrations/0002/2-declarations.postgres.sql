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
