"""Export and import, for dead letters and jobs alike."""

import json
import os
import re
import signal
import stat
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import redis

from seqctl.settings import VARIABLES
from tests.cli.conftest import numbers
from tests.formats.frozen import V1, load
from tests.support.steps import killed_after, overtaken_before


def test_remove_with_export_round_trips(seqctl, incident):
    group, saved = incident.group, Path("saved.jsonl")
    before = seqctl(group, "list", "--error", "410", "--json").json
    Path("taken").write_text("mine")
    seqctl(group, "remove", "--all", "--yes", "--export", "taken", code=2)
    seqctl(group, "remove", "--all", "--yes", "--export", "no/such/folder", code=2)
    assert Path("taken").read_text() == "mine"
    assert len(numbers(seqctl, incident)) == 9

    seqctl(group, "remove", "--error", "410", "--yes", "--export", saved)
    assert numbers(seqctl, incident) == list(range(6))
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert seqctl(group, "import", saved, "--json").json == {"added": 3, "updated": 0, "skipped": 0}
    assert seqctl(group, "import", saved, "--json").json == {"added": 0, "updated": 0, "skipped": 3}
    after = seqctl(group, "list", "--error", "410", "--json").json
    assert [item | {"id": "", "imported_at": ""} for item in after] == [
        item | {"id": "", "imported_at": ""} for item in before
    ]


def test_an_edited_export_updates_in_place_and_imports_into_another_store(seqctl, incident, tmp_path):
    lines = [json.loads(line) for line in seqctl(incident.group, "export").out.splitlines()]
    lines[2]["payload"]["n"] = 99
    edited = "\n".join(map(json.dumps, lines)).encode()
    assert seqctl(incident.group, "import", "-", "--json", stdin=edited).json == {
        "added": 0,
        "updated": 1,
        "skipped": 8,
    }
    assert numbers(seqctl, incident) == [0, 1, 3, 4, 5, 6, 7, 8, 99]

    other = ("--db", f"sqlite:///{tmp_path}/other.db", "--backend", "sqlite")
    seqctl("init", *other)
    assert seqctl(incident.group, "import", "-", *other, "--json", stdin=edited).json["added"] == 9
    assert numbers(seqctl, incident, *other) == [0, 1, 3, 4, 5, 6, 7, 8, 99]
    assert (
        "line 10" in seqctl(incident.group, "import", "-", *other, stdin=edited + b'\n{"id": 1}', code=2).err
    )


def test_an_edit_outside_the_payload_is_refused_not_doubled(seqctl, incident):
    edited = seqctl(incident.group, "export").out.replace('"hooks"', '"other"').encode()
    assert "only its payload" in seqctl(incident.group, "import", "-", stdin=edited, code=2).err
    assert len(numbers(seqctl, incident)) == 9


def test_long_numbers_keep_their_digits(seqctl, app):
    id = seqctl("queues", "send", "q", "[12345678901234567.89, null]").out.strip()
    app.driver.archive(id, "gone")
    seqctl("dead", "remove", id, "--export", "saved")
    seqctl("dead", "import", "saved")
    assert "[12345678901234567.89,null]" in seqctl("dead", "export").out


def tally(seqctl, incident, file, *flags):
    return tuple(seqctl(incident.group, "import", file, *flags, "--json").json.values())


def as_in_0_1(export):
    """The same lines as version 0.1.0 wrote them."""
    lines = map(json.loads, export.splitlines())
    return "".join(json.dumps({k: v for k, v in line.items() if k != "export"}) + "\n" for line in lines)


def export_from_elsewhere(seqctl, incident, name, first_id, store="elsewhere"):
    """Write six lines with ids that this store may yet give out, all made at the same instant."""
    line = json.loads(seqctl(incident.group, "export").out.splitlines()[0])
    stamps = ({"store": store, "line": n + 1, "last": n == 5} for n in range(6))
    lines = (line | {"id": str(first_id + n), "payload": {"n": n}, "export": s} for n, s in enumerate(stamps))
    Path(name).write_text("\n".join(map(json.dumps, lines)))


def finish_all(incident):
    incident.app.run(
        drain=True, exec="true", **({"type": "hook"} if incident.group == "jobs" else {"queues": ["hooks"]})
    )


@pytest.mark.parametrize("written_by", [str, as_in_0_1])
def test_a_second_import_never_takes_one_line_for_the_copy_of_another(seqctl, incident, written_by):
    export_from_elsewhere(seqctl, incident, "elsewhere", first_id=12)
    Path("elsewhere").write_text(written_by(Path("elsewhere").read_text()))
    seqctl(incident.group, "remove", "--all", "--yes")
    assert tally(seqctl, incident, "elsewhere") == (6, 0, 0)
    assert tally(seqctl, incident, "elsewhere") == (0, 0, 6)
    assert numbers(seqctl, incident) == list(range(6))
    seqctl(incident.group, "remove", "--all", "--yes", "--export", "copies")
    assert tally(seqctl, incident, "elsewhere") == (0, 0, 6)
    assert tally(seqctl, incident, "copies") == (6, 0, 0)
    assert tally(seqctl, incident, "elsewhere", "--again") == (6, 0, 0)


def test_records_of_two_stores_with_one_id_and_time_are_told_apart(seqctl, incident):
    for store in "ab":
        export_from_elsewhere(seqctl, incident, store, first_id=1, store=store)
        assert tally(seqctl, incident, store) == (6, 0, 0)


def test_what_has_gone_since_a_plain_export_is_skipped_and_counted(seqctl, incident):
    Path("saved").write_text(seqctl(incident.group, "export").out.replace('"n":8', '"n":99'))
    seqctl(incident.group, incident.retry, "--error", "503", "--yes")
    finish_all(incident)
    result = seqctl(incident.group, "import", "saved")
    assert "Added 0" in result.out and "6 gone since" in result.err
    assert numbers(seqctl, incident) == [6, 7, 99]
    assert tally(seqctl, incident, "saved", "--again") == (6, 0, 3)


def test_a_file_of_0_1_updates_what_is_here_and_adds_the_rest_once(seqctl, incident):
    Path("old").write_text(as_in_0_1(seqctl(incident.group, "export").out.replace('"n":8', '"n":99')))
    seqctl(incident.group, "remove", "--error", "503", "--yes")
    assert tally(seqctl, incident, "old") == (6, 1, 2)
    seqctl(incident.group, incident.retry, "--all", "--yes")
    finish_all(incident)
    assert tally(seqctl, incident, "old") == (0, 0, 9)


@pytest.mark.parametrize(
    ("kind", "group"),
    [("postgres", "dead"), ("postgres", "jobs"), ("redis", "dead"), ("sqlite", "dead"), ("sqlite", "jobs")],
)
def test_what_0_1_imported_is_not_imported_again(seqctl, request, kind, group):
    os.environ.update({VARIABLES[name]: value for name, value in load(request, V1, kind).items()})
    seqctl("init")
    original = json.loads((V1 / f"{kind}.contents.json").read_text())[group][0]  # 0.1.0 imported this one
    Path("old").write_text(json.dumps(original))
    seqctl(group, "remove", "--all", "--yes")
    assert "1 imported before" in seqctl(group, "import", "old").err
    assert seqctl(group, "import", "old", "--again", "--json").json["added"] == 1


def test_remove_with_export_brings_back_only_what_it_took(seqctl, db_app, tmp_path):
    ran = []
    db_app.job("t")(lambda job: ran.append(job.payload))
    db_app.enqueue("t", "runs meanwhile")
    db_app.enqueue("t", "parked", delay_ms=3_600_000)

    def remove():
        seqctl("jobs", "remove", "--state", "pending", "--yes", "--export", "saved")

    def work():
        Path("as first written").write_text(Path("saved").read_text())
        db_app.run(burst=True)

    assert overtaken_before(1, remove, work)
    assert ran == ["runs meanwhile"]
    assert [json.loads(line)["payload"] for line in Path("saved").read_text().splitlines()] == ["parked"]
    assert seqctl("jobs", "import", "as first written", "--json").json == {
        "added": 1,
        "updated": 0,
        "skipped": 1,
    }
    assert seqctl("jobs", "import", "saved", "--json").json["added"] == 0


def test_remove_with_export_killed_at_any_step_loses_and_doubles_nothing(seqctl, incident):
    for step in count(1):
        command = (incident.group, "remove", "--all", "--yes", "--export", file := f"saved{step}")
        killed = killed_after(step, lambda command=command: seqctl(*command))
        if Path(file).exists():
            seqctl(incident.group, "import", file)
        assert numbers(seqctl, incident) == list(range(9))
        if not killed:
            break
        if "SEQ_REDIS_DSN" in os.environ:  # rather than wait for the dead editor's lock to run out
            with redis.from_url(os.environ["SEQ_REDIS_DSN"]) as client:
                client.delete("seqctl:editors")


@pytest.mark.parametrize("fault", ["killed", "doubled"])
def test_an_import_killed_or_doubled_at_any_step_adds_each_once(seqctl, incident, fault):
    def run():
        seqctl(incident.group, "import", "file")

    for step in count(1):
        export_from_elsewhere(seqctl, incident, "file", first_id=1, store=f"store{step}")
        seqctl(incident.group, "remove", "--all", "--yes")
        happened = killed_after(step, run) if fault == "killed" else overtaken_before(step, run, run)
        run()
        assert numbers(seqctl, incident) == list(range(6))
        if not happened:
            break
    assert step > 1


def test_a_killed_export_leaves_no_file_under_its_name(seqctl, lite):
    lite.enqueue_many("t", range(1000))
    program = """
import os, signal, sys
from seqctl.cli.main import run
from seqctl.jobs.record import JobRecord
as_json = JobRecord.as_json
JobRecord.as_json = lambda job: os.kill(os.getpid(), signal.SIGKILL) if job.id == "900" else as_json(job)
run(["jobs", "export", "--state", "pending", "-o", "saved"])"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert not Path("saved").exists()
    (partial,) = Path().glob(".saved.*.partial")
    seqctl("jobs", "import", partial, code=2)


@pytest.mark.parametrize("incident", ["dead-sqlite", "jobs-sqlite"], indirect=True)
def test_an_export_that_was_cut_short_does_not_import_in_silence(seqctl, incident):
    lines = seqctl(incident.group, "export").out.encode().splitlines(keepends=True)

    def imported(some, *flags, code=0):
        return seqctl(incident.group, "import", "-", *flags, stdin=b"".join(some), code=code).err

    for length in range(1, 9):
        assert "cut short" in imported(lines[:length], code=2)
    assert "line 9" in imported([*lines[:8], lines[8][:-9]], code=2)
    assert "cut short" in imported([])
    assert "cut short" in imported(lines[:4], "--partial")
    assert "filtered" in imported(lines[1:7:2])
    assert "cut short" not in imported(lines[::-2])


def test_a_file_that_mended_work_does_not_bring_it_back_once_it_is_done(seqctl, incident):
    Path("mended").write_text(seqctl(incident.group, "export").out.replace('"n":0', '"n":99'))
    assert tally(seqctl, incident, "mended") == (0, 1, 8)
    seqctl(incident.group, incident.retry, "--all", "--yes")
    finish_all(incident)
    assert tally(seqctl, incident, "mended") == (0, 0, 9)
    assert numbers(seqctl, incident) == []


def test_what_was_mended_and_then_removed_can_be_brought_back(seqctl, incident):
    seqctl(incident.group, "export", "-o", "mended")
    tally(seqctl, incident, "mended")
    seqctl(incident.group, "remove", "--all", "--yes", "--export", "removed")
    assert tally(seqctl, incident, "removed") == (9, 0, 0)


def test_a_job_whose_dedupe_key_is_taken_is_imported_without_it(seqctl, db_app):
    for name in "first", "second":
        db_app.enqueue("t", name, dedupe_key="k")
        seqctl("jobs", "remove", "--state", "pending", "--yes", "--export", name)
    both = Path("first").read_bytes() + Path("second").read_bytes()
    seqctl("jobs", "import", "-", stdin=both)
    seqctl("jobs", "import", "first", "--again")
    found = [(job["payload"], job["dedupe_key"]) for job in seqctl("jobs", "list", "--json").json]
    assert found == [("first", "k"), ("second", None), ("first", None)]


def test_two_payloads_under_one_id_are_refused(seqctl, incident):
    line, other, *_ = seqctl(incident.group, "export").out.splitlines(keepends=True)
    split = line + other + re.sub(r'"n":\d', '"n":99', line)
    assert "line 3" in seqctl(incident.group, "import", "-", stdin=split.encode(), code=2).err


def test_a_detached_job_stays_detached_or_is_refused(seqctl, db_app):
    db_app.job("t")(lambda job: job.detach("outside"))
    db_app.enqueue("t", order_key="k")
    db_app.run(burst=True)
    seqctl("jobs", "remove", "--state", "detached", "--yes", "--export", "saved")
    rival = db_app.enqueue("t", order_key="k")
    assert "have its order key" in seqctl("jobs", "import", "saved", code=2).err
    db_app.remove(rival)
    seqctl("jobs", "import", "saved")
    assert [job["external_id"] for job in seqctl("jobs", "list", "--json").json] == ["outside"]


def test_a_detached_job_is_checked_before_anything_is_stored_and_keeps_its_turn(seqctl, db_app):
    db_app.job("t")(lambda job: job.detach("outside"))
    db_app.enqueue("t", order_key="k")
    db_app.run(burst=True)
    db_app.enqueue_many("t", range(2100), order_key="k")
    saved = []
    for state in "pending", "detached":  # so that the detached job is in the second batch
        seqctl("jobs", "remove", "--state", state, "--yes", "--export", state)
        saved.append(Path(state).read_bytes())
    rival = db_app.enqueue("t", order_key="k")
    assert "have its order key" in seqctl("jobs", "import", "-", stdin=b"".join(saved), code=2).err
    assert [job["id"] for job in seqctl("jobs", "list", "--json").json] == [rival]
    db_app.remove(rival)
    assert seqctl("jobs", "import", "-", "--json", stdin=b"".join(saved)).json["added"] == 2101
    db_app.run(burst=True)
    assert len(seqctl("jobs", "list", "--state", "detached", "--json").json) == 1
