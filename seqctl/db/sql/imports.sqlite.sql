-- name: imported
insert into seqctl_imports (kind, at_ms, number)
select :kind, json_extract(value, '$[0]'), json_extract(value, '$[1]') from json_each(:fingerprints) where true
on conflict do nothing
returning at_ms, number;
