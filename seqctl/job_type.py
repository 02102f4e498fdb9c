"""What `@app.job` returns."""

from collections.abc import Callable, Iterable
from functools import update_wrapper
from typing import Any, Generic, Unpack

from seqctl.client import Client
from seqctl.job import Job
from seqctl.options import EnqueueManyOptions, EnqueueOptions
from seqctl.work.context import Payload


class JobType(Generic[Payload]):
    """The handler, and a typed way to enqueue for it."""

    def __init__(
        self, type: str, function: Callable[[Job[Payload]], Any], client: Callable[[], Client]
    ) -> None:
        update_wrapper(self, function)
        self.type = type
        self._function = function
        self._client = client  # a function, because an app reads its settings on first use

    def __call__(self, job: Job[Payload]) -> Any:
        return self._function(job)

    def enqueue(self, payload: Payload, *, conn: Any = None, **options: Unpack[EnqueueOptions]) -> str:
        return self._client().enqueue_one(self.type, payload, options, conn)

    def enqueue_many(
        self, payloads: Iterable[Payload], *, conn: Any = None, **options: Unpack[EnqueueManyOptions]
    ) -> list[str]:
        client = self._client()
        return client.enqueue(client.new_jobs(self.type, payloads, options), conn).ids

    async def aenqueue(self, payload: Payload, *, conn: Any = None, **options: Unpack[EnqueueOptions]) -> str:
        client = self._client()
        return (await client.aenqueue(client.new_job(self.type, payload, options), conn)).ids[0]

    async def aenqueue_many(
        self, payloads: Iterable[Payload], *, conn: Any = None, **options: Unpack[EnqueueManyOptions]
    ) -> list[str]:
        client = self._client()
        return (await client.aenqueue(client.new_jobs(self.type, payloads, options), conn)).ids
