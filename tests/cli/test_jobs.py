import json

import pytest

from seqctl import Rate
from seqctl.admin import changes
from seqctl.records import Scope
from tests.conformance.jobs.stepping import sql
from tests.support.waiting import wait_for
from tests.support.workers import working


def why(seqctl, id):
    return {reason["reason"]: reason for reason in seqctl("jobs", "why", id, "--json").json["reasons"]}


def test_add_takes_every_option(seqctl, db_app):
    options = (
        "-q",
        "q",
        "--priority",
        -2,
        "--delay",
        "1h",
        "--ttl",
        "2h",
        "--order-key",
        "k",
        "--dedupe-key",
        "d",
    )
    id = seqctl("jobs", "add", "t", '{"n": 1}', *options).out.strip()
    again = seqctl("jobs", "add", "t", *options)
    assert again.out.strip() == id
    assert "nothing was added" in again.err
    job = seqctl("jobs", "show", id, "--json").json
    assert {
        "queue": "q",
        "priority": -2,
        "order_key": "k",
        "state": "pending",
        "payload": {"n": 1},
    }.items() <= job.items()
    assert job["created_at"] < job["run_at"] < job["expires_at"]
    assert "255" in seqctl("jobs", "add", "t", "--order-key", "k" * 256, code=2).err
    assert "Did you mean 'pending'" in seqctl("jobs", "list", "--state", "pendng", code=2).err


def test_show_has_each_attempt_and_its_traceback(seqctl, db_app):
    @db_app.job("invoice", max_attempts=2, base_delay_ms=0)
    def invoice(job):
        raise KeyError(f"attempt {job.attempt}")

    id = db_app.enqueue("invoice")
    db_app.run(drain=True)
    shown = seqctl("jobs", "show", id).out
    for text in ("Attempt 1", "KeyError: 'attempt 1'", "Attempt 2", "KeyError: 'attempt 2'", "in invoice"):
        assert text in shown
    assert why(seqctl, id)["failed"]["command"] == f"seqctl jobs retry {id}"
    assert "Did you mean 'invoice'" in seqctl("jobs", "list", "--type", "invoce", code=1).err
    assert "Did you mean 'invoice'" in seqctl("jobs", "add", "invoce").err


def test_bulk_commands_mean_failed_jobs_unless_told_otherwise(seqctl, db_app):
    id = db_app.enqueue("t")
    assert seqctl("jobs", "remove", "--all", "--yes", "--json").json["changed"] == 0
    assert seqctl("jobs", "export", "--all").out == ""
    assert "had not failed" in seqctl("jobs", "retry", id, code=1).out
    assert seqctl("jobs", "remove", "--state", "pending", "--yes", "--json").json["changed"] == 1
    assert why(seqctl, id).keys() == {"removed"}
    assert "finished, expired or never existed" in seqctl("jobs", "why", 99, code=1).err


def test_move_takes_whole_order_keys_and_says_what_it_left(seqctl, db_app):
    plain, there = db_app.enqueue("t", queue="old"), db_app.enqueue("t", queue="new")
    keyed = db_app.enqueue_many("t", [{"n": 1}, {"n": 2}], queue="old", order_key="k")

    def move(*arguments, code=0):
        return seqctl("jobs", "move", *arguments, "--to-queue", "new", code=code)

    assert "Would move 3 pending jobs to new" in move("-q", "old", "--dry-run").out
    assert "Moved 1 job to new. 1 already in new." in move(plain, there).out
    assert move("--where", "n=2", "--yes", "--json", code=1).json["left_with_key"] == 1
    assert [db_app.get(id).queue for id in keyed] == ["old", "old"]
    assert move("-q", "old", "--type", "t", "--yes", "--json").json["moved"] == 2
    assert {job["queue"] for job in seqctl("jobs", "list", "--json").json} == {"new"}
    move("--state", "active", code=2)


def test_type_and_state_narrow_a_selection(seqctl, lite):
    def listed(*filters):
        return [job["id"] for job in seqctl("jobs", "list", *filters, "--json").json]

    lite.job("broken", max_attempts=1)(lambda job: 1 / 0)
    lite.job("upload")(lambda job: job.detach("x"))
    failed, detached = lite.enqueue("broken"), lite.enqueue("upload")
    lite.run(burst=True)
    active, pending = lite.enqueue_many("broken", range(2))
    assert lite.worker().pollers[0].source.settle_and_claim([], {"default": 1}).claimed
    for state, id in {"pending": pending, "detached": detached, "failed": failed}.items():
        assert listed("--state", state) == [id]
    assert listed("--state", "active") == [detached, active]
    assert listed("--type", "broken") == [failed, active, pending]
    assert json.loads(seqctl("jobs", "export", "--state", "pending").out)["id"] == pending
    assert json.loads(seqctl("jobs", "export", detached).out)["id"] == detached
    assert seqctl("jobs", "retry", "--type", "upload", "--yes", "--json").json["changed"] == 0


def test_detached_jobs(seqctl, db_app):
    db_app.job("upload", max_attempts=1)(lambda job: job.detach("ext-1"))
    first, second = db_app.enqueue_many("upload", [1, 2])
    db_app.run(burst=True)
    assert [job["external_id"] for job in seqctl("jobs", "list", "--state", "detached", "--json").json] == [
        "ext-1"
    ] * 2
    assert "ext-1" in why(seqctl, first)["detached"]["text"]
    seqctl("jobs", "complete", first)
    assert "never existed" in seqctl("jobs", "complete", first, code=1).err
    assert seqctl("jobs", "fail", second, "--error", "rejected", "--json").json["state"] == "failed"
    assert seqctl("jobs", "show", second, "--json").json["last_error"] == "rejected"
    assert "not detached" in seqctl("jobs", "fail", second, code=1).err


def test_why_without_a_worker(seqctl, db_app):
    head, behind = db_app.enqueue_many("t", [1, 2], order_key="k")
    *_, last = db_app.enqueue_many("t", range(4))
    later = db_app.enqueue("t", delay_ms=60_000, ttl_ms=90_000)
    # A backoff can move a job past its ttl.
    sql(db_app, "update seqctl.jobs set run_at = run_at + 60000000 where id = :id", id=int(later))
    assert why(seqctl, behind)["order_key"]["command"] == f"seqctl jobs why {head}"
    assert why(seqctl, last)["ahead"]["text"].startswith("3 jobs ahead")
    assert why(seqctl, later).keys() == {"not_due", "expired", "no_worker"}
    seqctl("jobs", "promote", later, "--priority", 1)
    assert why(seqctl, later).keys() == {"no_worker"}


class Offline:
    def is_online(self):
        return False

    def subscribe(self, listener):
        pass


@pytest.mark.parametrize(
    ("reason", "options", "count"),
    [
        ("slots_full", {}, 4),
        ("type_limit", {"concurrency": 1}, 2),
        ("rate_limit", {"rate": Rate(1, 600_000)}, 2),
        ("offline", {}, 1),
        ("no_handler", {}, 1),
        ("backing_off", {"timeout_ms": 1, "base_delay_ms": 60_000}, 1),
    ],
)
def test_why_with_a_worker(seqctl, lite, reason, options, count):
    lite.network = Offline() if reason == "offline" else None
    lite.job("t", **options)(lambda job: job.signal.wait())
    *_, id = lite.enqueue_many("other" if reason == "no_handler" else "t", range(count))
    with working(lite):
        assert wait_for(lambda: why(seqctl, id).get(reason))["command"]


def test_schedules_run_and_list(seqctl, lite, tmp_path):
    (tmp_path / "seqctl.toml").write_text(
        'app = "tasks:app"\n[schedules.nightly]\ncron = "0 3 * * *"\ntz = "Europe/Paris"\njob = "report"\n'
    )
    (tmp_path / "tasks.py").write_text(
        "from seqctl import App\napp = App()\napp.schedule('broken', every_ms=60_000)(lambda: 1 / 0)\n"
    )
    assert "nightly" in seqctl("schedules", "list").err
    assert "enqueued job 1" in seqctl("schedules", "run", "nightly").out
    assert "ZeroDivisionError" in seqctl("schedules", "run", "broken", code=1).out
    assert "Did you mean 'nightly'" in seqctl("schedules", "run", "nighty", code=2).err
    broken, nightly = seqctl("schedules", "list", "--json").json
    assert (broken["last_outcome"], nightly["last_outcome"]) == ("failed", "ok")
    assert nightly["last_run_at"] < nightly["next_run_at"]
    assert "schedule_failed" in [finding["code"] for finding in seqctl("status", "--json").json["findings"]]


def fail_with_key(app, type, key):
    id = app.enqueue(type, dedupe_key=key)
    app.run(burst=True, exec="exit 65", type=type)
    return id


def test_a_bulk_retry_leaves_a_job_failed_if_its_dedupe_key_is_taken(seqctl, db_app):
    first, second, other_type, taken = (fail_with_key(db_app, *pair) for pair in ("ak", "ak", "bk", "at"))
    db_app.enqueue("a", dedupe_key="t")
    assert "Left 2 failed" in seqctl("jobs", "retry", "--all", "--yes").out
    assert [db_app.stores.jobs.get(id).state for id in (first, other_type)] == ["pending"] * 2
    result = seqctl("jobs", "retry", second, taken, "--json", code=1).json
    assert (result["retried"], result["key_taken"]) == (0, 2)
    assert seqctl("jobs", "retry", "--type", "a", "--limit", 1, "--yes", "--json").json["key_taken"] == 1
    assert seqctl("jobs", "retry", taken, "--json").json["retried"] == 1


def test_a_bulk_retry_runs_a_key_once_although_its_first_job_ends_between_batches(db_app):
    first = fail_with_key(db_app, "t", "k")
    between = db_app.enqueue_many("t", range(100))
    last = fail_with_key(db_app, "t", "k")
    steps = changes.retry(db_app.stores.jobs, Scope([int(id) for id in (first, *between, last)]))
    assert next(steps).changed < 100
    db_app.run(burst=True, exec="true", type="t")
    assert sum(step.key_taken for step in steps) == 1
    assert db_app.stores.jobs.get(last).state == "failed"


def test_an_answer_for_another_external_id_changes_nothing(seqctl, lite):
    lite.job("t")(lambda job: job.detach("second"))
    one, other = lite.enqueue_many("t", [1, 2])
    lite.run(burst=True)
    for verb, id in ("complete", one), ("fail", other):
        assert "another external id" in seqctl("jobs", verb, id, "--external-id", "first", code=1).err
        seqctl("jobs", verb, id, "--external-id", "second")
    assert [(job["id"], job["attempts"]) for job in seqctl("jobs", "list", "--json").json] == [(other, 1)]
