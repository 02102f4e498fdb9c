"""Finished jobs on the command line, and reading failures."""

import json

import pytest

from tests.cli.conftest import use


def test_finished_jobs_are_shown_and_listed_but_not_changed(seqctl, db_app):
    db_app.job("plain")(lambda job: None)
    db_app.job("export", queue="files", keep_result_ms=60_000)(lambda job: {"url": "s3://bucket/7"})
    plain, export = db_app.enqueue("plain", {"user": 7}), db_app.enqueue("export", {"user": 7})
    db_app.run(drain=True)
    removed, pending = db_app.enqueue_many("plain", range(2))
    db_app.remove(removed)

    def listed(state, *filters):
        return [job["id"] for job in seqctl("jobs", "list", "--state", state, *filters, "--json").json]

    assert listed("any") == [pending, removed, export, plain]
    assert listed("completed") == listed("completed", "--since", "1m") == [export, plain]
    assert listed("removed") == listed("any", removed) == [removed]
    assert listed("completed", "--until", "1m") == listed("expired") == []
    for filters in (["-q", "files"], ["--type", "export"], ["--where", "user=7"]):
        assert listed("any", *filters) == [export]
    assert seqctl("jobs", "list", "--state", "any").out.count("completed") == 2

    assert listed("completed", "--limit", "1") == [export]
    assert seqctl("jobs", "causes", "--state", "any", "--json").json == []
    seqctl("jobs", "causes", "--state", "completed", code=2)

    shown = seqctl("jobs", "show", export, "--json").json
    assert (shown["payload"], shown["result"], shown["attempts"]) == (
        {"user": 7},
        {"url": "s3://bucket/7"},
        1,
    )
    assert shown["created_at"] <= shown["started_at"] <= shown["finished_at"] < shown["kept_until"]
    assert "s3://bucket/7" in seqctl("jobs", "show", export).out
    assert "keep_result_ms" in seqctl("jobs", "show", plain).out
    assert seqctl("jobs", "why", plain, "--json").json["state"] == "completed"

    for command in (["remove"], ["retry"], ["move", "--to-queue", "q"]):
        for state in ("completed", "any"):
            seqctl("jobs", *command, "--state", state, "--yes", code=2)
    for command in ("remove", "retry", "promote", "complete"):
        assert "has a receipt that says completed" in seqctl("jobs", command, plain, code=1).err
    seqctl("jobs", "export", "--state", "completed", "-o", "done.jsonl")
    seqctl("jobs", "import", "done.jsonl", "--again", code=2)
    assert listed("any") == [pending, removed, export, plain]


def test_with_redis_alone_receipts_need_a_database(seqctl, redis_dsn):
    app = use({"backend": "redis", "redis_dsn": redis_dsn})
    assert "need a database" in seqctl("jobs", "list", "--state", "completed", code=2).err
    for read in (app.get, app.wait):
        with pytest.raises(ValueError, match="need a database"):
            read("1")


def test_causes_are_split_by_a_part_of_the_payload(seqctl, incident):
    found = seqctl(incident.group, "causes", "--by", "user.plan", "--json").json
    assert sorted((cause["pattern"][:8], cause["value"], cause["count"]) for cause in found) == [
        ("HTTP 410", "free", 2),
        ("HTTP 410", "pro", 1),
        ("HTTP 503", "free", 3),
        ("HTTP 503", "pro", 3),
    ]
    advice = seqctl(incident.group, "causes", "--by", "user.plan").err.partition("Next: seqctl ")[2]
    assert len(seqctl(*advice.split(), "--json").json) == 3
    assert "(none)" in seqctl(incident.group, "causes", "--by", "absent").out
    seqctl(incident.group, "causes", "--by", "a=1", code=2)


def test_show_folds_the_frames_of_libraries_and_json_keeps_them(seqctl, lite):
    @lite.job("t", max_attempts=1)
    def parse_reply(job):
        try:
            json.loads("{")
        except ValueError as error:
            raise OSError("bad reply") from error

    id = parse_reply.enqueue(None)
    lite.run(drain=True)
    shown = seqctl("jobs", "show", id).out
    assert "[3 frames in json]" in shown and "decoder.py" not in shown
    for kept in ('json.loads("{")', "JSONDecodeError", "in parse_reply", "OSError: bad reply"):
        assert kept in shown
    assert "decoder.py" in seqctl("jobs", "show", id, "--json").json["history"][0]["traceback"]
