"""`jobs edit` and `dead edit`."""

import json
import re
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cli.conftest import numbers

on_sqlite = pytest.mark.parametrize("incident", ["dead-sqlite", "jobs-sqlite"], indirect=True)


@pytest.fixture
def editor(monkeypatch, tmp_path):
    """Sets $EDITOR to a shell script, which gets the file as $1. Returns a function that lists the kept files."""
    (folder := tmp_path / "temporary files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.delenv("VISUAL", raising=False)

    def use(script):
        monkeypatch.setenv("EDITOR", shlex.join(["sh", "-c", script, "editor"]))
        return lambda: [path.read_text() for path in folder.iterdir()]

    return use


def first_id(seqctl, incident):
    return seqctl(incident.group, "list", "--where", "n=0", "--json").json[0]["id"]


def test_an_edit_replaces_the_payload_and_nothing_else(seqctl, incident):
    id = first_id(seqctl, incident)
    before = seqctl(incident.group, "show", id, "--json").json
    seqctl(incident.group, "edit", id, '{"n": 99}')
    after = seqctl(incident.group, "show", id, "--json").json
    assert after | {"edited_at": None} == before | {"payload": {"n": 99}, "edited_at": None}
    seqctl(incident.group, "edit", id, "{oops", code=2)
    assert "never existed" in seqctl(incident.group, "edit", "9" * 16, "1", code=1).err


def test_an_edit_can_queue_it_again(seqctl, incident):
    id = first_id(seqctl, incident)
    seqctl(incident.group, "edit", id, "-", f"--{incident.retry}", stdin=b'{"n": 99}')
    assert numbers(seqctl, incident) == list(range(1, 9))
    incident.app.run(burst=True)
    assert numbers(seqctl, incident) == [*range(1, 9), 99]


@on_sqlite
def test_the_editor_gets_indented_json_with_every_digit(seqctl, incident, editor):
    id = first_id(seqctl, incident)
    seqctl(incident.group, "edit", id, '{"n": 12345678901234567.89}')
    kept = editor("""cp "$1" seen; sed s/7.89$/7.88/ seen > "$1" """)
    seqctl(incident.group, "edit", id)
    assert Path("seen").read_text() == '{\n  "n": 12345678901234567.89\n}\n'
    assert "12345678901234567.88" in seqctl(incident.group, "export", id).out
    assert kept() == []


@on_sqlite
@pytest.mark.parametrize(
    ("script", "code", "text"),
    [("echo '{typed' > \"$1\"", 2, ["{typed\n"]), ('echo 5 > "$1"; exit 1', 1, ["5\n"]), ("true", 1, [])],
    ids=["bad JSON", "editor fails", "no edit"],
)
def test_what_was_typed_is_kept_when_it_is_not_stored(seqctl, incident, editor, script, code, text):
    kept = editor(script)
    result = seqctl(incident.group, "edit", first_id(seqctl, incident), f"--{incident.retry}", code=code)
    assert (f" - --{incident.retry} < " in result.err) == bool(text)
    assert (kept(), numbers(seqctl, incident)) == (text, list(range(9)))


def test_an_edit_is_refused_if_another_came_first_and_the_advice_stores_it(seqctl, incident, editor):
    id = first_id(seqctl, incident)
    rival = shlex.join([sys.executable, "-m", "seqctl", incident.group, "edit", id, '{"n": 50}'])
    editor(f"""{rival}; echo '{{"n": 99}}' > "$1" """)
    refused = seqctl(incident.group, "edit", id, code=1).err
    assert "changed meanwhile" in refused
    assert numbers(seqctl, incident)[-1] == 50
    _, *arguments, _, file = shlex.split(re.search("seqctl .* < .*", refused)[0])
    seqctl(*arguments, stdin=Path(file).read_bytes())
    assert numbers(seqctl, incident)[-1] == 99


def test_a_job_that_ran_during_the_edit_is_not_edited(seqctl, db_app, editor):
    id = db_app.enqueue("t", "old")
    worker = shlex.join(
        [sys.executable, "-m", "seqctl", "worker", "--type", "t", "--exec", "false", "--burst"]
    )
    kept = editor(f'{worker}; echo 1 > "$1"')
    assert "started or changed" in seqctl("jobs", "edit", id, code=1).err
    assert (seqctl("jobs", "show", id, "--json").json["payload"], kept()) == ("old", ["1\n"])


def test_only_a_job_that_is_not_running_is_edited_and_only_a_failed_one_retried(seqctl, db_app):
    db_app.job("t")(lambda job: job.detach("outside"))
    running = db_app.enqueue("t")
    db_app.run(burst=True)
    assert "active" in seqctl("jobs", "edit", running, "1", code=1).err
    pending = db_app.enqueue("t", "old")
    assert "not failed" in seqctl("jobs", "edit", pending, "1", "--retry", code=1).err
    before = db_app.stores.jobs.get(pending)
    seqctl("jobs", "edit", pending, json.dumps("new\0"))
    after = db_app.stores.jobs.get(pending)
    assert (after.as_json()["payload"], after.claims) == ("new\0", before.claims + 1)
    assert before.edited_at is None and after.edited_at


def test_with_no_terminal_and_no_editor_it_asks_for_the_payload(seqctl, lite, monkeypatch):
    for name in "VISUAL", "EDITOR":
        monkeypatch.delenv(name, raising=False)
    assert "Give the payload" in seqctl("jobs", "edit", lite.enqueue("t"), code=2).err
    monkeypatch.setenv("EDITOR", "no-such-editor")
    assert "not found" in seqctl("jobs", "edit", "1", code=2).err
