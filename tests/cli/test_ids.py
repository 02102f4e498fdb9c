"""An id of one store is not taken for another's, and a delete shows what it took."""

from tests.support.letters import bury, letters


def other_form(id):
    return id.lstrip("0") if id.startswith("0") else id.zfill(16)


def test_an_id_in_another_stores_form_is_refused(seqctl, app):
    bury(app.driver, "q", ["dead"])
    (letter,) = letters(app.driver)
    message, job = app.send("q", "live"), app.enqueue("t")
    for command in (
        ["queues", "delete", other_form(message)],
        ["queues", "release", other_form(message)],
        ["queues", "archive", other_form(message), "--reason", "r"],
        *(["dead", verb, other_form(letter.id)] for verb in ("show", "list", "remove", "requeue")),
        ["dead", "edit", other_form(letter.id), "1"],
        *(["jobs", verb, other_form(job)] for verb in ("show", "remove", "retry", "promote", "complete")),
    ):
        assert "Redis" in seqctl(*command, code=1).err
    assert not app.driver.delete(other_form(message)) and not app.remove(other_form(job))
    assert (letters(app.driver), app.driver.counts()["q"].depth) == ([letter], 1)
    assert app.stores.jobs.get(job)


def test_a_delete_prints_what_it_took(seqctl, app):
    first, second = app.send_many("mail", [{"run": "vip"}, 2])
    said = seqctl("queues", "delete", first).out
    assert "of mail" in said and "vip" in said
    assert {"queue": "mail", "payload": 2}.items() <= seqctl(
        "queues", "delete", second, "--json"
    ).json.items()
    bury(app.driver, "q", ["the dead one"])
    assert "the dead one" in seqctl("dead", "remove", letters(app.driver)[0].id).err
    assert "the job" in seqctl("jobs", "remove", app.enqueue("t", "the job")).err
