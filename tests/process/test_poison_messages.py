"""Good messages outlive a crash on their last read."""

import pytest

from tests.process.test_poison import restart_until_drained


@pytest.mark.parametrize(
    ("rig", "max_reads"),
    [("messages-postgres", 5), ("messages-redis", 1), ("messages-sqlite", 5)],
    indirect=["rig"],
)
def test_a_crash_on_the_last_read_costs_only_the_message_that_caused_it(rig, max_reads):
    rig.configure(lease_ms=400, tries=max_reads)
    ids = [rig.put("poison", "kill"), *(rig.put(name, "sleep", s=0.2) for name in "abc")]
    for _ in range(max_reads - 1):  # an outage
        rig.app.driver.read("plain", count=10)
        rig.app.driver.release_many(ids)
    restart_until_drained(rig)
    assert set(rig.names("end")) == set("abc")
    assert [(name, reason[:11]) for name, reason in rig.reasons().items()] == [("poison", "worker lost")]
    assert rig.attempts("poison") == [max_reads, max_reads + 1]
