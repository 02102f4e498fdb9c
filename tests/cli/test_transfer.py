"""Export and import, for dead letters and jobs alike."""

import json
import re
import stat
from pathlib import Path

from seqctl import App
from seqctl.records import Scope
from seqctl.testing import Harness
from tests.cli.conftest import numbers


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


def export_from_elsewhere(seqctl, incident, first_id):
    """Empty the store, and write six lines whose ids it may yet give out, all made at the same instant."""
    line = json.loads(seqctl(incident.group, "export").out.splitlines()[0])
    seqctl(incident.group, "remove", "--all", "--yes")
    lines = (line | {"id": str(first_id + n), "payload": {"n": n}} for n in range(6))
    Path("elsewhere").write_text("\n".join(map(json.dumps, lines)))


def test_a_second_import_never_takes_one_line_for_the_copy_of_another(seqctl, incident):
    export_from_elsewhere(seqctl, incident, first_id=12)
    assert tally(seqctl, incident, "elsewhere") == (6, 0, 0)
    assert tally(seqctl, incident, "elsewhere") == (0, 0, 6)
    assert numbers(seqctl, incident) == list(range(6))
    seqctl(incident.group, "remove", "--all", "--yes", "--export", "copies")
    assert tally(seqctl, incident, "copies") == (6, 0, 0)
    assert tally(seqctl, incident, "elsewhere", "--again") == (6, 0, 0)


def test_a_file_that_mended_work_does_not_bring_it_back_once_it_is_done(seqctl, incident):
    Path("mended").write_text(seqctl(incident.group, "export").out.replace('"n":0', '"n":99'))
    assert tally(seqctl, incident, "mended") == (0, 1, 8)
    seqctl(incident.group, incident.revive, "--all", "--yes")
    incident.app.run(
        drain=True, exec="true", **({"type": "hook"} if incident.group == "jobs" else {"queues": ["hooks"]})
    )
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


def test_copies_made_at_one_instant_in_two_stores_are_not_mistaken_for_each_other(seqctl, lite, tmp_path):
    lite.driver.archive_many(lite.send_many("q", range(3)), "gone")
    [letters] = lite.driver.dead.scan(Scope())
    copies = set()
    for name in "ab":
        with Harness(App(), db_dsn=f"sqlite:///{tmp_path}/{name}.db") as harness:
            harness.clock.advance(-harness.clock() / 1000 + 1)
            harness.app.driver.dead.restore(letters, once=True)
            copies |= {letter["id"] for letter in harness.dead_letters()}
    assert len(copies) == 6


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
