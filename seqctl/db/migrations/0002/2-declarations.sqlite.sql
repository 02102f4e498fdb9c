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
