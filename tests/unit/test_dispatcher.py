"""Where poison candidates go, and how they take turns when no child can be made."""

import threading
from dataclasses import replace

from seqctl.jobs.row import JobRow
from seqctl.policy.backoff import Backoff
from seqctl.policy.crashes import CRASH_LIMIT
from seqctl.work.attempt import Attempt
from seqctl.work.handler import JOBS, Handler
from seqctl.worker import dispatcher
from seqctl.worker.held import HeldWork
from seqctl.worker.log import Log
from seqctl.worker.state import WorkerState

HANDLER = Handler(JOBS, "t", "q", print, "thread", Backoff(), 30_000, 30_000)
WANTED = {"q": 3, "other": 3}


def attempt(id, losses=2, handler=HANDLER):
    return Attempt(JobRow(id, "q", 1, b"null", 1, "t", interruptions=losses), handler=handler)


class Rig:
    """Plays the poller and the runner of one dispatcher."""

    def __init__(self, *, has_children=False, turn=None):
        self.held, self.started, self.delays = HeldWork(WANTED), [], {}
        self.dispatcher = dispatcher.Dispatcher(
            self.held, self, lambda: has_children, turn or threading.Lock(), WorkerState(0), Log()
        )

    def poll(self, claimed=(), *, settled=()):
        for one in settled:
            del self.held.attempts[one.row.id]
        self.held.attempts |= {one.row.id: one for one in claimed}
        self.dispatcher.dispatch(claimed, [one for one in claimed if one.row.interruptions >= 2])
        self.dispatcher.after_poll()
        return self.dispatcher.allow(WANTED)

    def start(self, attempts):
        self.started += attempts
        return 0

    def hand_back(self, attempts, delay_ms=0):
        self.delays |= dict.fromkeys(attempts, delay_ms)


def test_candidates_go_to_a_child_unless_their_code_is_outside_the_worker_anyway():
    rig, outside = Rig(has_children=True), [{"options": {"exec": "true"}}, {"executor": "process"}]
    claimed = [attempt("a"), attempt("b", 1), *(attempt("c", 2, replace(HANDLER, **own)) for own in outside)]
    assert rig.poll(claimed) == WANTED and rig.started == claimed
    assert [one.executor for one in claimed] == ["candidate", None, None, None]


def test_without_a_child_one_candidate_starts_once_the_others_are_back_in_the_store(monkeypatch):
    rig, first, second, normal = Rig(), attempt("a"), attempt("b"), attempt("c", 0)
    monkeypatch.setattr(dispatcher, "_QUICK_TURN_S", 3600)
    assert rig.poll([first, second, normal]) == {"other": 3}
    assert (rig.started, rig.delays) == ([normal], {second: 0})
    assert rig.poll(settled=[second]) == {"other": 3} and rig.started == [normal, first]

    monkeypatch.setattr(dispatcher, "_QUICK_TURN_S", -1)
    assert rig.poll() == WANTED
    rig.poll([again := attempt("b"), behind := attempt("d", 0)])
    assert rig.started == [normal, first, behind] and rig.delays[again] > 0
    rig.poll(settled=[first, again])
    rig.poll([at_last := attempt("b")])
    assert rig.started[-1] is at_last


def test_the_turn_is_shared_by_all_kinds_of_work():
    turn = threading.Lock()
    jobs, messages = Rig(turn=turn), Rig(turn=turn)
    jobs.poll([attempt("a")])
    assert messages.poll([waiting := attempt("b")]) == WANTED
    assert not messages.started and messages.delays[waiting] > 0


def test_without_a_child_a_candidate_gives_up_at_the_crash_limit():
    rig, spent, next_one = Rig(), attempt("a", CRASH_LIMIT), attempt("b", CRASH_LIMIT - 1)
    rig.poll([spent, next_one])
    assert spent.outcome.error.startswith("worker lost") and next_one.outcome.kind != "failed"
    assert rig.started == [spent, next_one]
