from pathlib import Path

from seqctl.policy.consumers import consumer_options


def waits(seqctl, *flags):
    return [tuple(row.values()) for row in seqctl("backoff", *flags, "--json").json]


def test_json_has_only_the_real_waits(seqctl):
    assert list(seqctl("backoff", "--json").json[0]) == [
        "failure",
        "min_ms",
        "max_ms",
        "total_min_ms",
        "total_max_ms",
    ]
    assert waits(seqctl, "--base", 1000, "--max", 60000) == [
        (1, 500, 1000, 500, 1000),
        (2, 1000, 2000, 1500, 3000),
        (3, 2000, 4000, 3500, 7000),
        (4, 4000, 8000, 7500, 15000),
    ]
    assert waits(seqctl, "--base", "1m", "--max", "90s", "--attempts", 3, "--no-jitter") == [
        (1, 60_000, 60_000, 60_000, 60_000),
        (2, 90_000, 90_000, 150_000, 150_000),
    ]
    assert waits(seqctl, "--attempts", 1) == []


def test_the_table_says_where_it_gives_up_and_goes_on_to_the_cap(seqctl):
    real, beyond = seqctl("backoff").out.split("With more attempts")
    assert "#5       Gives up, after 7.5 s to 15 s" in real
    assert "30 s to 1 min 0 s  1 min 2 s to 2 min 3 s" in beyond.splitlines()[-1]
    assert "With more attempts" not in seqctl("backoff", "--attempts", 8).out


def test_a_queues_policy(seqctl):
    assert waits(seqctl, "-q", "seq_webhooks")[-1][-1] == (37 * 3600 + 35 * 60 + 5) * 1000
    assert [wait[1] for wait in waits(seqctl, "-q", "seq_email")] == [60_000, 120_000, 240_000, 480_000]
    Path("seqctl.toml").write_text("[queues.mine]\nmax_reads = 2\nbase_delay_ms = 10")
    assert waits(seqctl, "-q", "mine") == [(1, 5, 10, 5, 10)]
    assert "Did you mean 'mine'" in seqctl("backoff", "-q", "mien").err


def test_retry_after(seqctl):
    assert "2 min 0 s" in seqctl("backoff", "--retry-after", "120").out
    assert seqctl("backoff", "--retry-after", "soon", "--json").json["delay_ms"] is None


def test_bad_numbers(seqctl):
    for flags in (["--base", "-1"], ["--max", "nan"], ["--attempts", "0"], ["--base", "1e400"]):
        seqctl("backoff", *flags, code=2)


def test_max_attempts_in_a_queues_table_limits_its_reads_too():
    assert consumer_options("q", {"max_attempts": 20})["max_reads"] == 20
