from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seqctl import InvalidInputError, Rate
from seqctl.policy import options
from seqctl.settings import load_settings

CLEAN = '# café\napp = "tâches:app"\n\n[types."é"]\nrate = {max = 2, per_ms = 1000}\nexec = """a\nb"""\n'


def load(content, **flags):
    Path("seqctl.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_settings(**flags)


def test_flag_then_environment_then_file_then_default(monkeypatch):
    assert load_settings().concurrency_of("q", 3) == 3
    content = "concurrency = 4\n[queues.own]\nconcurrency = 40"
    monkeypatch.setenv("SEQ_CONCURRENCY", " ")
    assert [load(content).concurrency_of(queue, 3) for queue in ("q", "own")] == [4, 40]
    monkeypatch.setenv("SEQ_CONCURRENCY", "5")
    assert [load(content).concurrency_of(queue, 3) for queue in ("q", "own")] == [5, 5]
    assert load(content, concurrency=1000).concurrency_of("own", 3) == 1000


def test_a_named_file_must_exist_and_its_sqlite_path_is_relative_to_it(monkeypatch, tmp_path):
    monkeypatch.setenv("SEQ_CONFIG", "project/other.toml")
    with pytest.raises(InvalidInputError, match=r"Cannot read .*other\.toml"):
        load_settings()
    Path("project").mkdir()
    Path("project/other.toml").write_text('db_dsn = "sqlite:///jobs.db"')
    assert load_settings().db_dsn == f"sqlite:///{tmp_path}/project/jobs.db"
    assert load("", config="seqctl.toml").db_dsn is None


@pytest.mark.parametrize(
    "saved", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.strip(), f"\n\n{CLEAN}\n"]
)
def test_a_file_as_people_save_it_reads_the_same(saved):
    assert load(saved) == load(CLEAN)
    assert load(saved).types["é"]["rate"] == Rate(2, 1000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((CLEAN.encode(encoding), "not UTF-8") for encoding in ("utf-16", "latin-1")),
        ('app = "a:b"'.encode("utf-16-le"), "not UTF-8"),
        ("app = tasks:app", "not valid TOML.*line 1"),
        ("concurrency = " + "9" * 5000, "not valid TOML"),
        ("concurrency = 0x" + "f" * 5000, "whole number"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("concurency = 2", "Did you mean 'concurrency'"),
        ("[queue.mail]", "Did you mean 'queues'"),
        ("[types.t]\ntimeout = 5", r"\[types.t\].*Did you mean 'timeout_ms'"),
        ('[types.t]\ntimeout_ms = "5s"', "number of milliseconds.*not '5s'"),
        ('concurrency = "8"', "whole number.*not '8'"),
        ("[types.t]\nconcurrency = 0", "from 1 to"),
        ("[types.t]\nrate = {max = 1}", "per_ms"),
        ("[types.mail.send]\nexec = 'x'", r'\[types."mail.send"\]'),
        ("queues = 1", r"\[queues.NAME\]"),
        ("[queues]\nconcurrency = 1", "must be a table"),
        ('backend = "postgress"', "Did you mean 'postgres'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_cause(content, message):
    with pytest.raises(InvalidInputError, match=message):
        load(content)


def test_a_bad_variable_is_named_and_no_secret_is_shown(monkeypatch):
    dsn = "postgresql://me:hunter2@db/x"
    assert "hunter2" not in repr(load("", db_dsn=dsn))
    for variable in ("SEQ_QUEUE", "SEQ_CONCURRENCY"):
        monkeypatch.setenv(variable, dsn)
        with pytest.raises(InvalidInputError, match=variable) as caught:
            load_settings()
        assert "hunter2" not in str(caught.value)


@settings(suppress_health_check=list(HealthCheck), max_examples=300)
@given(
    st.sampled_from(["", "[queues.q]", "[types.t]", "[schedules.s]", "[network]", "[[types]]", "[[queues.q]]"]),
    st.sampled_from([*options.CHECKS, "queues", "network", "types.t"]),
    st.sampled_from(["0", "-1", "7", "1.5", "nan", "inf", "true", '""', '"x"', '"\\u0000"', "[]", "[1]", "{}",
                     "{max = 1, per_ms = nan}", "2027-01-03", "04:00:00"]),
)  # fmt: skip
def test_any_value_under_any_key_loads_or_is_refused(section, key, value):
    with suppress(InvalidInputError):
        assert load(f"{section}\n{key} = {value}").path.name == "seqctl.toml"
