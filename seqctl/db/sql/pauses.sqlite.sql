-- SQLite has one writer at a time, and its workers notice any write, so these are empty.

-- name: lock_for_claim
-- name: lock_out_claims
-- name: wake_all_workers
