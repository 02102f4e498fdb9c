-- Schedules belong to an app, and remember what its workers have declared. See schedules/roster.py.
-- `timing` and `action` are those that next_run_at and position were worked out for.
alter table seqctl.schedules
    drop constraint schedules_pkey,
    drop column owner,
    add column id bigint generated always as identity primary key,
    add column app text not null default 'default',
    add column versions text default '[]',  -- JSON: its declarations, in the order in which they were first seen
    add column in_force text not null default '',  -- one of those
    add column retired_at bigint,
    add column heir text,  -- the name that its app was given, when this schedule was left behind
    add column failures integer not null default 0,  -- ticks in a row
    add column failing_since bigint,
    add column interruptions integer not null default 0;  -- ticks in a row that began and never ended

create unique index schedules_name on seqctl.schedules (name, app);
create index schedules_declared on seqctl.schedules (id) where versions is not null;
