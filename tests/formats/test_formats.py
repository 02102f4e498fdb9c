"""A store written by any released version opens whole, and its work runs."""

import json
from pathlib import Path

import pytest

from seqctl import App
from seqctl.records import Scope
from seqctl.testing import Harness
from tests.formats.contents import FROZEN_AT, contents
from tests.formats.frozen import load


@pytest.mark.parametrize("name", ["postgres", "redis", "sqlite"])
@pytest.mark.parametrize(
    "version", sorted(int(path.name[1:]) for path in Path(__file__).parent.glob("v[0-9]*"))
)
def test_a_released_store_opens_whole(request, version, name):
    folder = Path(__file__).with_name(f"v{version}")
    expected = json.loads((folder / f"{name}.contents.json").read_text())
    app, ran = App(), []
    app.consumer("mail")(ran.append)
    if expected["jobs"]:
        app.job("task")(ran.append)
    with Harness(app, **load(request, folder, name)) as harness:
        harness.clock.advance((FROZEN_AT - harness.clock()) / 1000)
        found = contents(app)
        for kind, items in expected.items():  # later versions may add keys
            assert [
                {key: new[key] for key in old} for old, new in zip(items, found[kind], strict=True)
            ] == items

        assert app.stores.resume("mail")
        sum(app.driver.dead.retry(Scope([int(letter["id"]) for letter in expected["dead"]])))
        for job in expected["jobs"]:
            app.fail(job["id"]) if job["external_id"] else app.retry(job["id"])
        harness.drain()
        assert len(ran) == sum(len(expected[kind]) for kind in ("messages", "dead", "jobs"))
        assert not expected["jobs"] or int(app.enqueue("task")) > int(expected["jobs"][-1]["id"])
