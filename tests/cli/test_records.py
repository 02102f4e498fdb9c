"""What `dead` and `jobs` share, run against both."""

import json
import re
import signal
from contextlib import closing
from pathlib import Path

import pytest

from seqctl.cli import writes
from seqctl.records import Scope
from tests.cli.conftest import numbers


def stats(seqctl):
    (row,) = seqctl("queues", "stats", "hooks", "--json").json
    return row


def test_list_causes_and_selectors(seqctl, incident):
    group = incident.group
    listed = seqctl(group, "list", "--json").json
    keys = {
        "dead": {"id", "queue", "payload", "read_count", "reason", "created_at", "dead_at"},
        "jobs": {
            "id",
            "queue",
            "type",
            "state",
            "payload",
            "attempts",
            "run_at",
            "last_error",
            "external_id",
        },
    }
    assert keys[group] <= listed[0].keys()
    assert isinstance(listed[0]["id"], str)
    assert listed[0]["created_at"].endswith("Z")

    causes = seqctl(group, "causes", "--json").json
    assert [(c["count"], c["pattern"]) for c in causes] == [
        (6, "HTTP 503 from <url> after <duration>"),
        (3, "HTTP 410 from <url> after <duration>"),
    ]
    assert {"cause", "count", "sample", "first_at", "last_at"} <= causes[0].keys()

    assert numbers(seqctl, incident, "--cause", causes[1]["cause"]) == [6, 7, 8]
    assert numbers(seqctl, incident, "--error", "http 410", "--where", "user.plan=pro") == [7]
    assert numbers(seqctl, incident, "--where", "n=4") == [4]
    assert numbers(seqctl, incident, "--since", "1h", "-q", "hooks") == list(range(9))
    assert numbers(seqctl, incident, "--until", "1h") == []
    assert numbers(seqctl, incident, "--until", "2020-01-01") == []
    cut = seqctl(group, "list", "--limit", 2)
    assert len(cut.out.splitlines()) == 3
    assert "Only the first 2" in cut.err
    assert "Did you mean 'hooks'" in seqctl(group, "list", "-q", "hoks", code=1).err
    assert "HTTP 503" in seqctl(group, "show", listed[0]["id"]).out
    assert "never existed" in seqctl(group, "show", "999", code=1).err
    assert len(seqctl(group, "list", listed[0]["id"], "999", "--json", code=1).json) == 1


@pytest.mark.parametrize("group", ["dead", "jobs"])
def test_list_stops_at_fifty_and_says_so(seqctl, lite, group):
    lite.driver.archive_many(lite.send_many("q", range(52)), "gone")
    lite.enqueue_many("t", range(52))
    for flags, count in (([], 50), (["--limit", 51], 51), (["--limit", 52], 52), (["--all"], 52)):
        result = seqctl(group, "list", *flags, "--json")
        assert (len(result.json), "Only the first" in result.err) == (count, count < 52)


@pytest.mark.parametrize("incident", ["dead-sqlite", "jobs-sqlite"], indirect=True)
def test_export_writes_a_new_file_or_stdout(seqctl, incident):
    export = (incident.group, "export", "--queue", "hooks", "--error", "410")
    seqctl(*export, "-o", "saved.jsonl")
    seqctl(incident.group, "export", "-o", "saved.jsonl", code=2)
    saved = Path("saved.jsonl").read_text()
    assert sorted(json.loads(line)["payload"]["n"] for line in saved.splitlines()) == [6, 7, 8]
    assert seqctl(*export, "-o", "-").out == saved
    assert len(seqctl(incident.group, "export", "1", "999", code=1).out.splitlines()) == 1


def test_piped_output_is_plain_and_whole(seqctl, lite, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    reason = "the receiver said no " * 8 + "twice"
    id = lite.send("q", 1)
    lite.driver.archive(id, reason)
    _, line = seqctl("dead", "list").out.splitlines()
    assert line.split()[0] == id and reason in line
    for command in ("dead list", "dead causes", "queues stats", "status"):
        assert not re.search("[\x1b\u2500-\u257f]", seqctl(*command.split()).out)


def test_a_write_by_filter_needs_a_yes_and_never_means_everything_by_accident(seqctl, incident):
    write = (incident.group, incident.retry)
    assert "--yes --all" in seqctl(*write, code=2).err
    assert "--all" in seqctl(*write, "--yes", code=2).err
    assert "--all" in seqctl(*write, "--yes", "--limit", 3, code=2).err
    for empty in (["--error", ""], ["-q", " "], ["--cause", ""], ["--where", "n="], [""], ["-"]):
        seqctl(*write, "--yes", *empty, code=2)
    dry = seqctl(*write, "--error", "503", "--dry-run", "--json")
    assert (dry.json["matched"], dry.json["changed"]) == (6, 0)
    assert "HTTP 503" in dry.err
    assert numbers(seqctl, incident) == list(range(9))

    assert seqctl(*write, "--error", "503", "--yes", "--rate", "1/m", "--json").json["changed"] == 6
    assert numbers(seqctl, incident) == [6, 7, 8]
    assert (stats(seqctl)["ready"], stats(seqctl)["delayed"]) == (1, 5)


def test_a_write_by_id_just_happens_and_reports_what_it_did_not_find(seqctl, incident):
    first, second, *_ = (item["id"] for item in seqctl(incident.group, "list", "--json").json)
    result = seqctl(incident.group, incident.retry, first, "999", "nonsense", "--json", code=1)
    assert (result.json["changed"], result.json["not_found"]) == (1, ["999", "nonsense"])
    assert seqctl(incident.group, incident.retry, first, "--json", code=1).json["changed"] == 0
    seqctl(incident.group, "remove", "-", stdin=f'"{second}"\r\n'.encode())
    assert len(numbers(seqctl, incident)) == 7


def test_a_write_acts_only_on_what_the_preview_showed(seqctl, incident, monkeypatch):
    app, ids = incident.app, [item["id"] for item in seqctl(incident.group, "list", "--json").json]
    store = app.driver.dead if incident.group == "dead" else app.stores.jobs

    def meanwhile(*arguments, **options):
        sum(store.remove(Scope([int(ids[0])])))
        app.send("hooks", {"n": 0}) if incident.group == "dead" else app.enqueue("hook", {"n": 0})
        app.run(burst=True)
        return True

    monkeypatch.setattr(writes.Write, "confirm", meanwhile)
    result = seqctl(incident.group, "remove", "--json").json
    assert (result["matched"], result["changed"], result["skipped"]) == (9, 8, 1)
    assert numbers(seqctl, incident) == [0]


def test_secrets_in_another_programs_reasons_are_not_shown(seqctl, lite):
    lite.driver.archive(lite.send("q", 1), "gone")
    with closing(lite.stores.db.connect()) as file:
        file.execute("update seq_queue_dead set reason = 'password=hunter22 at postgres://u:hunter22@db'")
    for command in ("dead causes", "dead list", "dead show 1", "dead export", "status"):
        assert "hunter22" not in seqctl(*command.split()).out + seqctl(*command.split(), "--json").out


def test_ctrl_c_stops_between_batches_and_says_how_far_it_got(seqctl, app, monkeypatch):
    app.driver.archive_many(app.send_many("q", range(500)), "gone")
    retry = type(app.driver.dead).retry

    def interrupted(self, *arguments, **options):
        for count in retry(self, *arguments, **options):
            signal.raise_signal(signal.SIGINT)
            yield count

    monkeypatch.setattr(type(app.driver.dead), "retry", interrupted)
    result = seqctl("dead", "requeue", "--all", "--yes", code=130)
    counts = app.driver.counts()["q"]
    assert 0 < counts.depth < 500
    assert counts.depth + counts.dead == 500
    assert f"Stopped after {counts.depth} of 500" in result.err


@pytest.mark.parametrize(
    "command", [["list"], ["causes"], ["show", "1"], ["list", "--json"], ["remove", "--dry-run"]]
)
def test_stored_text_cannot_steer_the_terminal(seqctl, lite, command):
    hostile = "[/x] :100: \x1b]52;c;x\x07 \x9b2J \u202e"
    lite.driver.archive(lite.send("q", hostile), hostile)
    result = seqctl("dead", *command)
    shown = result.out + result.err
    assert "[/x]" in shown
    assert not set(shown) & set("\x1b\x07\x9b\u202e")


@pytest.mark.parametrize(
    "selectors",
    [
        ["--error", "503", "--error", "410"],
        ["-q", "a", "-q", "hooks"],
        ["--until", "6M"],
        ["--where", "n!=1"],
        ["--where", "n==1"],
    ],
)
def test_a_selector_that_could_mean_something_else_is_refused(seqctl, lite, selectors):
    for group in "dead", "jobs":
        seqctl(group, "remove", "--yes", *selectors, code=2)
