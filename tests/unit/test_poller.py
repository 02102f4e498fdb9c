"""The poller, one round trip at a time, between a scripted source and a runner that starts nothing."""

import io
import math
import threading
from time import monotonic

import pytest

from seqctl import StoreError, UnreachableError
from seqctl.policy.backoff import Backoff
from seqctl.policy.outcomes import RELEASED
from seqctl.work.attempt import Attempt
from seqctl.work.handler import JOBS, Handler
from seqctl.work.row import WorkRow
from seqctl.work.source import Poll
from seqctl.worker.completions import Completions
from seqctl.worker.dispatcher import Dispatcher
from seqctl.worker.held import HeldWork
from seqctl.worker.idle import Activity, IdleCheck
from seqctl.worker.log import Log
from seqctl.worker.outage import Outage
from seqctl.worker.poller import Poller
from seqctl.worker.state import WorkerState

HANDLER = Handler(JOBS, "t", "q", print, "thread", Backoff(), 30_000, 30_000)


def attempt(id, handler=HANDLER):
    return Attempt(WorkRow(str(id), "q", 1, b"null", 1), handler=handler)


class Rig:
    """Plays the source and the runner of one poller. Each poll takes the next of `replies`, and raises an error."""

    label = "the store"

    def __init__(self, slots=3, handler=HANDLER, *, drain=False):
        self.slots, self.handlers = {"q": slots}, [handler]
        self.replies, self.calls, self.started, self.aborted, self.lost = [], [], [], [], []
        self.refreshes = self.maintained = 0
        self.work_is_left, self.caught_up = False, threading.Event()
        self.state, self.activity, self.output = WorkerState(0), Activity(1), io.StringIO()
        self.log, held, pipe = Log(self.output), HeldWork(self.slots), self.state.new_wake_pipe()
        self.log.count(self.handlers)
        self.completions = Completions(pipe)
        dispatcher = Dispatcher(held, self, bool, threading.Lock(), self.state, self.log)
        idle = IdleCheck(self, self.activity, self.catch_up, self.state, pipe, wait_for_later=True)
        outage = Outage(self.label, self.log)
        self.poller = Poller(
            self, held, self.completions, dispatcher, outage, idle if drain else None, self.log
        )

    def poll(self, reply=None, *, ended=()):
        """Returns what the poller asked of the source: the attempts to settle, and how many to claim."""
        for one in ended:
            self.completions.put(one)
        self.replies.append(reply or Poll())
        try:
            self.wait_s = self.poller.poll()
        except StoreError as error:
            self.poller.outage.failed(error)
        return self.calls[-1]

    def settle_and_claim(self, finished, wanted):
        self.calls.append((list(finished), wanted.get("q", 0)))
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        return reply

    def renew(self, held):
        return self.lost

    def refresh(self):
        self.refreshes += 1

    def catch_up(self):
        self.maintained += 1
        return self.caught_up

    def has_work(self):
        return self.work_is_left

    def start(self, attempts):
        self.started += attempts
        return math.inf

    def hand_back(self, attempts):
        for one in attempts:
            one.outcome = RELEASED
            self.completions.put(one)

    def abort(self, one):
        self.aborted.append(one)


def test_one_round_trip_settles_what_ended_and_claims_for_the_free_slots():
    rig, (a, b, c) = Rig(), map(attempt, "abc")
    assert rig.poll(Poll([a, b, c])) == ([], 3)
    assert rig.poll() == ([], 0)
    assert rig.poll(ended=[a, c]) == ([a, c], 2)
    assert rig.started == [a, b, c] and rig.log.totals() == {"completed": 2}
    assert list(rig.poller.held.attempts) == ["b"]


def test_many_slots_are_claimed_half_at_a_time():
    assert Rig(slots=1000).poll() == ([], 500)


def test_outcomes_are_kept_through_an_outage_and_then_written_before_any_claim():
    rig, a = Rig(), attempt("a")
    rig.poll(Poll([a]))
    assert rig.poll(UnreachableError("away"), ended=[a]) == ([a], 3)
    assert rig.poller.outage.last_error == "away"
    assert rig.poll() == ([a], 0) and rig.wait_s == 0
    assert rig.poll() == ([], 3)
    assert rig.poller.outage.last_error is None and "the store is back" in rig.output.getvalue()


@pytest.mark.parametrize(("lease_has_ended", "counted"), [(False, {"completed": 1}), (True, {})])
def test_a_refusal_after_a_lost_reply_is_a_success_only_within_the_lease(lease_has_ended, counted):
    rig, a = Rig(), attempt("a")
    rig.poll(Poll([a]))
    rig.poll(UnreachableError("no reply"), ended=[a])
    if lease_has_ended:
        a.renewed_at = monotonic() - 31
    rig.poll(Poll(refused=[a]))
    assert rig.log.totals() == counted
    assert ("changed nothing" in rig.output.getvalue()) == lease_has_ended


def test_a_store_that_refuses_from_the_start_ends_the_worker_and_an_outage_does_not():
    for error, ends in ((UnreachableError("away"), False), (StoreError("no privilege"), True)):
        outage, raised = Outage("the store", Log()), False
        try:
            assert max(outage.failed(error) for _ in range(100)) == 1
        except StoreError:
            raised = True
        assert raised == ends


def test_work_that_is_claimed_again_supersedes_its_old_attempt():
    rig, old, new = Rig(), attempt("a"), attempt("a")
    rig.poll(Poll([old]))
    rig.poll(Poll([new]))
    assert rig.aborted == [old]
    assert rig.poll(ended=[old]) == ([], 2)
    assert rig.poll(ended=[new]) == ([new], 3)


def test_a_stopping_worker_claims_nothing_and_hands_back_a_claim_that_was_under_way():
    rig, a = Rig(), attempt("a")

    class StopsOnTheWay(list):
        def pop(self, index):
            rig.state.stop()
            return super().pop(index)

    rig.replies = StopsOnTheWay()
    rig.poll(Poll([a]))
    assert rig.poll() == ([a], 0)
    assert rig.started == [] and a.outcome == RELEASED


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_claim_that_took_half_its_lease_starts_only_if_it_is_still_ours(is_lost):
    hasty = Handler(JOBS, "t", "q", print, "thread", Backoff(), 30_000, lease_ms=0)
    rig, a = Rig(handler=hasty), attempt("a", hasty)
    rig.lost = [a] * is_lost
    rig.poll(Poll([a]))
    assert rig.started == [a] * (not is_lost)


def test_a_drain_ends_only_after_maintenance_and_a_fresh_look_find_nothing():
    rig, a = Rig(drain=True), attempt("a")
    rig.poll(Poll([a]))
    rig.poll(ended=[a])
    rig.poll()
    assert (rig.maintained, rig.refreshes, rig.activity.all_idle) == (1, 0, False)
    rig.caught_up.set()
    rig.poll()
    assert (rig.maintained, rig.refreshes, rig.activity.all_idle) == (1, 1, False)
    rig.work_is_left = True
    rig.poll()
    assert not rig.activity.all_idle
    rig.work_is_left = False
    rig.poll()
    assert rig.activity.all_idle
    rig.activity.note()  # another source has settled something, which may have enqueued here
    assert not rig.activity.all_idle
