-- name: imported
-- Remembers what was imported, so that importing a file twice doubles nothing.
insert into seqctl.imports (kind, at_ms, number)
select cast(:kind as text), (value ->> 0)::bigint, (value ->> 1)::bigint from jsonb_array_elements(:fingerprints::jsonb)
on conflict do nothing
returning at_ms, number;
