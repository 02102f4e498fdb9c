"""Random operations and crashes on three workers, against a model of the queue."""

from dataclasses import dataclass

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from seqctl import NonRetryableError, Rate
from seqctl.policy.crashes import LOSS_LIMIT
from tests.conformance.jobs.stepping import LEASE_MS, Stepper, raises, sql

MAX_ATTEMPTS, RETRY_MS, RATE = 2, 100, Rate(2, 1000)
POLICY = {"max_attempts": MAX_ATTEMPTS, "delays_ms": (RETRY_MS,)}
TYPES = {"plain": POLICY, "single": POLICY | {"concurrency": 1}, "rated": POLICY | {"rate": RATE}}

workers, picks = st.integers(0, 2), st.integers(0, 50)


@dataclass
class Expected:
    id: int
    type: str
    key: str | None
    priority: int
    run_at: int
    state: str = "pending"
    attempts: int = 0
    losses: int = 0
    claim: object = None  # the attempt whose outcome counts
    lease_until: int = 0


class Queue(RuleBasedStateMachine):
    def __init__(self, app, clock):
        super().__init__()
        self.app, self.clock = app, clock
        for table in ("jobs", "types"):
            sql(app, f"delete from seqctl.{table}")
        self.jobs, self.rated_starts = {}, []
        self.workers = [Stepper(app, TYPES) for _ in range(3)]
        self.held = [[], [], []]

    def now(self):
        return self.clock() // 1000

    def having(self, *states):
        return [job for job in self.jobs.values() if job.state in states]

    def may_start(self, job):
        of_key = [other for other in self.having("pending", "active", "detached") if other.key == job.key]
        return (
            job.state == "pending"
            and job.run_at <= self.now()
            and (job.key is None or all(other.state == "pending" and other.id >= job.id for other in of_key))
            and (job.type != "single" or not any(other.type == "single" for other in self.having("active")))
            and (
                job.type != "rated"
                or sum(at > self.now() - RATE.per_ms for at in self.rated_starts) < RATE.max
            )
        )

    def started(self, worker, claims):
        for claim in claims:
            job = self.jobs[int(claim.id)]
            assert self.may_start(job) and claim.attempt == job.attempts + 1
            job.state, job.claim, job.lease_until = "active", claim, self.now() + LEASE_MS
            self.rated_starts += [self.now()] * (job.type == "rated")
            self.held[worker].append(claim)

    def count_failure(self, job, final=False):
        job.attempts, job.losses = job.attempts + 1, 0
        job.state = "failed" if final or job.attempts == MAX_ATTEMPTS else "pending"
        job.run_at = self.now() + RETRY_MS

    @rule(
        type=st.sampled_from(list(TYPES)),
        key=st.sampled_from([None, "a", "a", "b"]),
        priority=st.integers(0, 1),
        delay=st.sampled_from([0, 0, 0, 500]),
        count=st.integers(1, 3),
    )
    def enqueue(self, type, key, priority, delay, count):
        for id in self.app.enqueue_many(type, range(count), order_key=key, priority=priority, delay_ms=delay):
            assert int(id) not in self.jobs
            self.jobs[int(id)] = Expected(int(id), type, key, priority, self.now() + delay)

    @rule(worker=workers, count=st.integers(1, 3))
    def claim_after_a_fresh_look(self, worker, count):
        claims = self.workers[worker].claim(count)
        for claim in claims:
            best = min(
                filter(self.may_start, self.jobs.values()), key=lambda j: (-j.priority, j.run_at, j.id)
            )
            assert int(claim.id) == best.id
            self.started(worker, [claim])
        assert len(claims) == count or not any(map(self.may_start, self.jobs.values()))

    @precondition(lambda self: any(self.held))
    @rule(
        worker=workers,
        ends=st.lists(st.sampled_from(["complete", "raise", "give up", "detach"]), min_size=1, max_size=2),
        count=st.integers(0, 2),
    )
    def settle_and_claim_without_a_fresh_look(self, worker, ends, count):
        worker = next(w % 3 for w in range(worker, worker + 3) if self.held[w % 3])
        finished, refused = [], []
        for end in ends[: len(self.held[worker])]:
            claim = self.held[worker].pop(0)
            if any(other.id == claim.id for other in finished):
                self.held[worker].append(claim)
                continue
            finished.append(claim)
            if end == "detach":
                claim.detach("outside")
            elif end != "complete":
                raises(claim, NonRetryableError() if end == "give up" else OSError())
            job = self.jobs.get(int(claim.id))
            if not (job and job.state == "active" and job.claim is claim):
                refused.append(claim)
            elif end == "complete":
                del self.jobs[job.id]
            elif end == "detach":
                job.state = "detached"
            else:
                self.count_failure(job, end == "give up")
        result = self.workers[worker].step(count, finished)
        assert list(result.refused) == refused
        self.started(worker, result.claimed)

    @rule(worker=workers)
    def crash(self, worker):
        self.workers[worker].close()
        self.workers[worker], self.held[worker] = Stepper(self.app, TYPES), []

    @rule(ms=st.sampled_from([RETRY_MS, 900, LEASE_MS]), frozen=workers)
    def time_passes(self, ms, frozen):
        """All but one worker renew their leases. That one keeps its claims, and settles them late."""
        self.clock.advance(ms)
        for worker in {0, 1, 2} - {frozen}:
            for claim in self.held[worker]:
                job = self.jobs.get(int(claim.id))
                ours = bool(job and job.state == "active" and job.claim is claim)
                assert self.workers[worker].renew(claim) == ours
                if ours:
                    job.lease_until = self.now() + LEASE_MS
        self.workers[0].maintain("recovery")
        for job in self.having("active"):
            if job.lease_until <= self.now():
                job.losses += 1
                job.state = "failed" if job.losses == LOSS_LIMIT else "pending"

    def choose(self, pick, *states):
        jobs = self.having(*states)
        return jobs[pick % len(jobs)]

    @precondition(lambda self: self.having("failed"))
    @rule(pick=picks)
    def retry(self, pick):
        job = self.choose(pick, "failed")
        assert self.app.retry(str(job.id))
        job.state, job.attempts, job.losses, job.run_at = "pending", 0, 0, self.now()

    @precondition(lambda self: self.jobs)
    @rule(pick=picks)
    def remove(self, pick):
        job = self.choose(pick, "pending", "active", "detached", "failed")
        assert self.app.remove(str(self.jobs.pop(job.id).id))

    @precondition(lambda self: self.having("detached"))
    @rule(pick=picks, succeeded=st.booleans())
    def answer(self, pick, succeeded):
        job = self.choose(pick, "detached")
        if succeeded:
            assert self.app.complete(str(self.jobs.pop(job.id).id))
        else:
            assert self.app.fail(str(job.id))
            self.count_failure(job)

    @invariant()
    def no_job_is_lost_or_invented(self):
        stored = {
            id: ("pending" if state in ("new", "parked", "ready") else state, attempts)
            for id, state, attempts in sql(self.app, "select id, state, attempts from seqctl.jobs")
        }
        assert stored == {job.id: (job.state, job.attempts) for job in self.jobs.values()}

    def teardown(self):
        for worker in self.workers:
            worker.close()


def test_the_store_behaves_like_its_model(app, harness):
    run_state_machine_as_test(
        lambda: Queue(app, harness.clock),
        settings=settings(max_examples=40, stateful_step_count=60, phases=[Phase.generate]),
    )
