"""The rules of `seqctl alerts`, run by Prometheus's own promtool."""

import json
import os
import re
import subprocess
from pathlib import Path
from urllib.request import Request, urlopen

from prometheus_client.parser import text_string_to_metric_families

from seqctl.monitor.server import Server
from seqctl.testing import Harness
from tests.support.programs import require

UP = {"seqctl_store_up{}": "1x40", "seqctl_workers{}": "2x40"}
MAIL = 'queue="mail",kind="jobs"'
NOT_PAUSED = {f"seqctl_queue_paused{{{MAIL}}}": "0x40"}
PAUSED = {f"seqctl_queue_paused{{{MAIL}}}": "1x40"}
OLD = {f"seqctl_queue_oldest_age_seconds{{{MAIL}}}": "0+60x40"}
GROWING = {f"seqctl_queue_ready{{{MAIL}}}": "0+100x40"}
CRITICAL = 'seqctl_findings{severity="critical",code="failing"}'


def failures(ratio, retrying):
    return {f"seqctl_queue_failure_ratio{{{MAIL}}}": ratio, f"seqctl_queue_retrying{{{MAIL}}}": retrying}


# A sample a minute, and the one alert that must be firing after half an hour. None: no alert may ever fire.
SCENES = {
    "a critical finding": ({CRITICAL: "_x27 1x12"}, "SeqctlCritical"),
    "the store is down": ({"seqctl_store_up{}": "1x26 0x13"}, "SeqctlStoreDown"),
    "every reporter has died": (dict.fromkeys(UP, "1x20 stale"), "SeqctlSilent"),
    "nothing was ever scraped": (dict.fromkeys(UP, "_x40"), "SeqctlSilent"),
    "no worker": ({"seqctl_workers{}": "2x20 0x19"}, "SeqctlNoWorker"),
    "an old queue": (OLD | NOT_PAUSED, "SeqctlQueueOld"),
    "a growing queue": (GROWING | NOT_PAUSED, "SeqctlQueueGrowing"),
    "a third of the attempts fail": (failures("0.33x40", "50x40"), "SeqctlManyFailures"),
    "a job gave up": ({f"seqctl_queue_failed{{{MAIL}}}": "0x25 1x14"}, "SeqctlWorkGaveUp"),
    "a message died": ({'seqctl_queue_dead{queue="q",kind="messages"}': "7x25 9x14"}, "SeqctlWorkGaveUp"),
    "an overdue schedule": (
        {'seqctl_schedule_overdue_seconds{name="n"}': "0+60x40"},
        "SeqctlScheduleOverdue",
    ),
    "a warning": ({'seqctl_findings{severity="warning",code="dead"}': "1x40"}, None),
    "a critical finding that passes at once": ({CRITICAL: "_x10 1 stale"}, None),
    "one failed scrape of the store": ({"seqctl_store_up{}": "1x10 0 1x28"}, None),
    "a deploy": ({"seqctl_workers{}": "2x10 0 0 2x27", "seqctl_store_up{}": "1x10 stale _ 1x27"}, None),
    "workers that cannot be counted": ({"seqctl_workers{}": "_x40"}, None),
    "a paused queue": (OLD | GROWING | PAUSED, None),
    "a bulk load that drains": ({f"seqctl_queue_ready{{{MAIL}}}": "0x5 100000-1000x34"}, None),
    "a stray retry in an empty night": (failures("1x40", "1x40"), None),
    "old dead letters, then fewer": ({f"seqctl_queue_failed{{{MAIL}}}": "500x20 3x19"}, None),
}


def promtool(*arguments, stdin=None):
    done = subprocess.run([require("promtool"), *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def scene(name, series, alert):
    """Two processes report each series, and an alert must still fire only once."""
    inputs = [
        {"series": selector.replace("{", f'{{job="shop",instance="{instance}",'), "values": values}
        for selector, values in (UP | series).items()
        for instance in "ab"
    ]
    firing = 'ALERTS{alertstate="firing"}'
    check = {
        "expr": f"count by (alertname) ({firing if alert else f'last_over_time({firing}[1h])'})",
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    return {"name": name, "interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def test_each_rule_fires_when_it_should_and_only_then(seqctl):
    Path("rules.yml").write_text(seqctl("alerts").out)
    Path("rules.json").write_text(seqctl("alerts", "--json").out)
    rules = seqctl("alerts", "--json").json["groups"][0]["rules"]
    assert promtool("check", "rules", "rules.yml", "rules.json").count(f"{len(rules)} rules found") == 2
    assert {rule["alert"] for rule in rules} == {alert for _, alert in SCENES.values() if alert}
    tests = [scene(name, *given) for name, given in SCENES.items()]
    Path("tests.json").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    promtool("test", "rules", "tests.json")


def test_the_rules_use_only_metrics_and_labels_that_are_served(seqctl, lite):
    lite.job("charge", base_delay_ms=60_000)(lambda job: 1 / 0)
    lite.schedule("tidy", every_ms=3_600_000)(lambda: None)
    with Harness(lite, db_dsn=lite.settings.db_dsn) as harness:
        lite.enqueue_many("charge", range(10))
        harness.run()
    os.environ["SEQ_ADMIN_TOKEN"] = "the-operator-token"
    lite.configure()
    url = Server(lite.stores, lite.settings).start("0")
    with urlopen(Request(f"{url}/metrics", headers={"Authorization": "Bearer the-operator-token"})) as reply:
        text = reply.read().decode()
    promtool("check", "metrics", stdin=text)
    assert 'seqctl_findings{code="failing",severity="critical"} 1.0' in text
    assert 'seqctl_queue_retrying{kind="jobs",queue="default"} 10.0' in text
    assert 'seqctl_queue_failure_ratio{kind="jobs",queue="default"} 1.0' in text
    served = {s.name: {"job", *s.labels} for f in text_string_to_metric_families(text) for s in f.samples}
    for rule in seqctl("alerts", "--json").json["groups"][0]["rules"]:
        grouped = {label for by in re.findall(r"by \((.*?)\)", rule["expr"]) for label in by.split(", ")}
        for metric in re.findall(r"seqctl_\w+", rule["expr"]):
            assert grouped <= served[metric], rule
