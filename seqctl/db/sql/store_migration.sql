-- What runs before and after the files in ../migrations. `seqctl init --sql` prints these too, so each does its own
-- checking, and none takes a parameter.

-- name: wait_without_limit
-- Building an index takes as long as the table is large, and so does waiting for another process to build it.
select set_config('statement_timeout', '0', true), set_config('lock_timeout', '0', true);

-- name: limit_lock_waits
-- Producers queue behind a table lock that we wait for, so give up before they do.
set local lock_timeout = '5s';

-- name: create_schema
-- CREATE SCHEMA IF NOT EXISTS needs the right to create schemas even when the schema exists.
do $$ begin
    if not exists (select from pg_namespace where nspname = '{schema}') then
        create schema {schema};
    end if;
end $$;

-- name: lock_tables
-- Until the commit, no process reads the version, stores a job or registers as a worker.
lock table seqctl.schema_version, seqctl.jobs, seqctl.workers;

-- name: require_version
do $$ begin
    if (select version from seqctl.schema_version) <> {version} then
        raise 'this script upgrades schema version {version}, and the database has another. Run: seqctl init --sql';
    end if;
end $$;

-- name: require_no_workers
-- now() is the start of the transaction, so a heartbeat that our locks held up does not make a worker look lost.
do $$ declare
    live text := (select string_agg(id, ', ') from seqctl.workers
                  where heartbeat_at >= date_part('epoch', now()) * 1000000 - {lost_after});
begin
    if live is not null then
        raise 'workers of seqctl 0.1.0 are live (%). Stop them, then upgrade again', live;
    end if;
end $$;

-- name: remember_tables
select set_config('seqctl.old_tables', cast(array_agg(oid) as text), true) is not null
from pg_class where relnamespace = cast('seqctl' as regnamespace);

-- name: copy_grants
-- New tables get the owner and the grants of seqctl.jobs, and whoever may read the version may read seqctl.store.
-- A role that may insert jobs may use new sequences.
do $$ declare
    jobs_owner regrole := (select relowner from pg_class where oid = 'seqctl.jobs'::regclass);
    added record;
    given record;
begin
    for added in
        select oid::regclass as name, relname, relkind from pg_class
        where relnamespace = 'seqctl'::regnamespace and relkind in ('r', 'p', 'v', 'S')
          and oid <> all (current_setting('seqctl.old_tables')::oid[])
        order by relkind = 'S'
    loop
        if has_schema_privilege(jobs_owner, 'seqctl', 'create') or current_setting('is_superuser')::boolean then
            execute format('alter table %s owner to %s', added.name, jobs_owner);
        end if;
        for given in
            select case when added.relkind = 'S' then 'USAGE' else privilege_type end as privilege,
                   case when grantee = 0 then 'public' else grantee::regrole::text end as grantee,
                   case when is_grantable then 'with grant option' end as grant_option
            from pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
            where (oid = 'seqctl.jobs'::regclass and (added.relkind <> 'S' or privilege_type = 'INSERT'))
               or (oid = 'seqctl.schema_version'::regclass and added.relname = 'store' and privilege_type = 'SELECT')
        loop
            execute format('grant %s on %s to %s %s', given.privilege, added.name, given.grantee, given.grant_option);
        end loop;
    end loop;
end $$;

-- name: mark_v1_messages
update seqctl.store set last_v1_message_id = coalesce((select max(id) from seq.queue_messages), 0);

-- name: record_version
update seqctl.schema_version set version = {version}, oldest_compatible = {oldest_compatible};
