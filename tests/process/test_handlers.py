"""Whatever a handler raises, returns or does to its process costs only its own attempt."""

import json
import signal

import psutil
import pytest

from seqctl import InvalidInputError
from tests.process.rig import any_store, both_kinds, every_server, every_store
from tests.support.waiting import wait_for

REASONS = {
    "cancelled": "CancelledError",
    "interrupt": "KeyboardInterrupt",
    "exit": "SystemExit",
    "generator_exit": "GeneratorExit",
    "stop_iteration": "StopIteration",
    "group": "ValueError\nSystemExit",
    "unspeakable": "Unspeakable",
    "evasive": "raised",
}


@both_kinds
def test_anything_that_can_be_raised_is_an_ordinary_failure(rig):
    rig.configure(tries=2)
    expected = {}
    for to in ("plain", "awaited"):
        for error, reason in REASONS.items():
            rig.put(f"{to} {error}", "fail", error=error, to=to)
            expected[f"{to} {error}"] = reason
        rig.put(f"{to} recursion", "recurse", to=to)
        expected[f"{to} recursion"] = "RecursionError"
    for action, reason in (("exit_in_a_task", "SystemExit"), ("cancel_itself", "CancelledError")):
        rig.put(action, action, to="awaited")
        expected[action] = reason
    good = rig.put_quick(3, to="awaited")
    rig.drain()
    reasons = rig.reasons()
    assert {name: reason for name, reason in expected.items() if reason not in reasons[name]} == {}
    assert {tuple(rig.attempts(name)) for name in expected} == {(1, 2)}
    assert rig.names("end") == good


@any_store
def test_an_error_whose_text_never_comes_times_out(rig):
    rig.configure(tries=1, timeout_ms=300)
    rig.put("mute", "fail", error="speechless")
    rig.drain(
        patches={"seqctl.worker.watchdog.STUCK_AFTER_S": 0, "seqctl.worker.watchdog.HUNG_AFTER_TIMEOUTS": 1}
    )
    assert "timed out" in rig.reasons()["mute"]


@both_kinds
def test_any_result_is_a_success_unless_it_is_code_that_has_not_run(rig):
    for result in ("generator", "coroutine", "shapeless", "false", "exception"):
        rig.put(result, result=result)
    rig.drain()
    reasons = rig.reasons()
    assert reasons.keys() == {"generator", "coroutine"}
    assert "did not run" in reasons["generator"]
    assert "SystemExit" in reasons["coroutine"]
    assert rig.attempts("shapeless") == [1]


@any_store
@pytest.mark.parametrize("action", ["stop_the_loop", "cancel_the_others", "close_output"])
def test_the_worker_goes_on_after_a_handler_meddles_with_its_process(rig, action):
    rig.configure(tries=1)
    rig.put("meddler", action, to="awaited")
    good = rig.put_quick(6, to="awaited")
    rig.drain()
    assert rig.names("start") == rig.names("end") == ["meddler", *good]
    assert (rig.left(), rig.reasons()) == ([], {})


@both_kinds
def test_a_forked_child_ends_as_a_script_would_and_runs_no_other_work(rig):
    codes = {}
    for to in ("plain", "awaited"):
        for child, code in {"returns": 0, "exits": 7, "raises": 1}.items():
            rig.put(f"{to} {child}", "fork", child=child, to=to)
            codes[f"{to} {child}"] = code
        rig.put_quick(5, to=to, prefix=to)
    worker = rig.drain("--concurrency", 20)
    assert {entry["name"]: entry["code"] for entry in rig.ledger("child")} == codes
    assert [entry["pid"] for entry in rig.ledger("start")] == [worker.pid] * 16
    assert rig.reasons() == {}


@any_store
def test_multiprocessing_works_in_a_handler(rig):
    rig.put("parent", "use_multiprocessing")
    rig.drain()
    assert [entry["code"] for entry in rig.ledger("child")] == [[0, -signal.SIGTERM]]


@every_store
def test_any_text_in_an_error_is_stored_and_cannot_steer_the_log(rig):
    rig.configure(tries=1)
    texts = [
        "\0",
        "\ud800",
        "\x1b]52;c;AAAA\x07",
        "\u202e\x9b",
        "'; drop table x; --",
        '"}\\',
        "%s $1 :a",
        "\x1e\n🙂",
    ]
    for number, text in enumerate(texts):
        rig.put(str(number), "fail", error="escaped", text=json.dumps(f"<{text}>"))
    output = rig.drain(text=True).output
    stored = {name: reason.removeprefix("ValueError: ") for name, reason in rig.reasons().items()}
    assert stored == {str(n): f"<{text}>" for n, text in enumerate([r"\u0000", r"\ud800", *texts[2:]])}
    assert "drop table" in output
    assert not set(output) & set("\0\x1b\x07\u202e\x9b\x1e")


@every_store
def test_huge_errors_are_cut_and_huge_payloads_are_refused(rig):
    rig.configure(tries=2)
    rig.put_quick(20, do="fail", error="huge")
    worker = rig.drain()
    records = rig.given_up()
    assert len(records) == 20
    assert all("cut from 8,000,0" in record.error for record in records)
    assert max(len(json.dumps(record.as_json())) for record in records) < 25_000
    assert len(worker.output) < 50_000
    with pytest.raises(InvalidInputError, match="1 MiB"):
        rig.put("big", text="x" * 50_000_000)
    assert rig.left() == []


@both_kinds
def test_failures_leave_no_memory_threads_or_files_behind(rig):
    def usage_after(count):
        for to in ("plain", "awaited"):
            rig.put_quick(count, do="fail_holding_memory", to=to)
        rig.await_empty()
        return process.memory_info().rss, process.num_threads(), process.num_fds()

    rig.configure(tries=1)
    process = psutil.Process(rig.start("--concurrency", 2).ready().pid)
    memory, threads, files = usage_after(10)
    later_memory, later_threads, later_files = usage_after(75)
    assert later_memory - memory < 100_000_000  # the handlers held 1,500 MB in all
    assert later_threads <= threads + 4
    assert later_files <= files + 4


@every_server
def test_hundreds_failing_or_timing_out_at_the_same_instant_are_all_recorded(rig):
    rig.configure(tries=1, timeout_ms=2000)
    failing = rig.put_quick(100, do="wait_deafly_then_fail", prefix="failing")
    hanging = rig.put_quick(500, do="hang", to="awaited", prefix="hanging")
    worker = rig.start("--drain", "--concurrency", 1000)
    wait_for(lambda: len(rig.ledger("start")) >= 600)
    rig.open_gate()
    assert worker.wait() == 0
    reasons = rig.reasons()
    assert reasons.keys() == {*failing, *hanging}
    assert all("timed out after 2000ms" in reasons[name] for name in hanging)
    assert len(rig.ledger("start")) == 600
