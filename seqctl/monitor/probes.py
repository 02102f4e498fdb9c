"""Yes-or-no questions about a queue, answered from an index. A worker asks them as it starts and as it ends."""

from collections.abc import Collection

from seqctl.stores import Stores


def has_pending_jobs(stores: Stores, queue: str) -> bool:
    if stores.db is None:
        return False
    jobs = stores.job_store()
    return bool(jobs.db.rows(jobs.queries("any_pending", queue=queue)))


def has_pending_work(stores: Stores, queues: Collection[str]) -> bool:
    """Whether any of these queues holds a job or a message, due or not."""
    _, first_messages = stores.driver.heads(list(queues))
    return bool(first_messages) or any(has_pending_jobs(stores, queue) for queue in queues)
