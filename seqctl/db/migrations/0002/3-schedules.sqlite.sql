-- The same changes as in 3-schedules.postgres.sql, which explains them.

alter table seqctl_schedules rename to seqctl_schedules_v1;
create table seqctl_schedules (
    name text not null,
    timing text not null,
    action text not null,
    next_run_at bigint not null,
    claims bigint not null default 0,
    lease_until bigint,
    last_run_at bigint,
    last_outcome text,
    last_detail text,
    position text,
    id integer primary key autoincrement,
    app text not null default 'default',
    versions text default '[]',
    in_force text not null default '',
    retired_at bigint,
    heir text,
    failures integer not null default 0,
    failing_since bigint,
    interruptions integer not null default 0
);
insert into seqctl_schedules (name, timing, action, next_run_at, claims, lease_until, last_run_at, last_outcome,
                              last_detail, position)
select name, timing, action, next_run_at, claims, lease_until, last_run_at, last_outcome, last_detail, position
from seqctl_schedules_v1;
drop table seqctl_schedules_v1;

create unique index seqctl_schedules_name on seqctl_schedules (name, app);
create index seqctl_schedules_declared on seqctl_schedules (id) where versions is not null;
