-- Asking a live worker where its handlers are.

-- name: ask_for_stacks
insert into seqctl.stack_requests (worker_id, id, asked_at, item) values (:worker, :id, :now, :item);

-- name: stack_requests
select id, item from seqctl.stack_requests
where worker_id = :worker and answer is null and asked_at > :now - :age;

-- name: answer_stacks
update seqctl.stack_requests set answer = :answer where worker_id = :worker and id = :id;

-- name: stack_answers report
select worker_id, answer from seqctl.stack_requests where id = :id and answer is not null;

-- name: drop_stack_requests
-- Also those of a command that was killed.
delete from seqctl.stack_requests where id = :id or asked_at < :now - :age;
