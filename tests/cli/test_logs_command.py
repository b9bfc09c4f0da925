import json
import time
from datetime import datetime

import pytest

from tests.log.logbook import FIXTURE, START, Logbook, run


def test_a_log_of_version_1_opens_whole():
    output = run("logs", "--json", "--samples", FIXTURE)
    assert output == (0, FIXTURE.read_text(), "")
    assert len(run("logs", "--samples", FIXTURE).out.splitlines()) == len(output.records) == 78


def test_an_incident_is_one_readable_line_and_samples_are_hidden():
    lines = run("logs", FIXTURE).out.splitlines()
    assert len(lines) == 13
    assert lines[2] == (
        f"{datetime.fromtimestamp(1798182203):%Y-%m-%d %H:%M:%S}  loader 1  crash        worker 0, "
        "batch 40 of epoch 0: was killed by SIGSEGV at train.py:25 in add_features; replaced it "
        "and retried the batch"
    )
    assert lines[-1].endswith("699 batches in 7 epochs, 1 skipped, 5 restarts, 1 retried, 2 hedged")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--cause hang,crash", ["crash", "hang", "hang"]),
        ("--cause hang --cause crash --worker 0", ["crash", "hang"]),
        ("--worker 1", ["slow", "hang", "memory_leak"]),
        ("--loader 2", ["pool_started", "pool_closed"]),
        ("--event run,pool_closed --rank 0", ["run", "pool_closed", "pool_closed"]),
        ("--event sample --loader 2", ["sample"] * 23),
        ("--rank 1", []),
    ],
)
def test_filters_combine(flags, expected):
    records = run("logs", "--json", *flags.split(), FIXTURE).records
    assert [record.get("cause", record["event"]) for record in records] == expected


def test_since_takes_an_age_a_date_or_a_time_of_day(tmp_path):
    log = Logbook(time.time() - 7200).incident("crash").sample(seconds=7000).incident("hang")
    path, between = log.save(tmp_path), datetime.fromtimestamp(time.time() - 600)
    for since in "10m", "1.5h", f"{between:%Y-%m-%d %H:%M}", f"{between:%H:%M}":
        assert [r["cause"] for r in run("logs", "--json", "--since", since, path).records] == [
            "hang"
        ]
    assert "expected an age such as 10m" in run("logs", "--since", "lunch", path).err


def test_a_misspelt_cause_is_answered_with_those_in_the_log():
    output = run("logs", "--cause", "hung", FIXTURE)
    assert output.out == ""
    assert "causes are crash, exception, hang, memory_leak and slow" in output.err


def stack_lines(*arguments):
    lines = run("logs", "--stacks", *arguments).out.splitlines()
    return [line.removeprefix("    | ") for line in lines if line.startswith("    | ")]


def test_stacks_show_the_users_frames_without_the_machinery():
    assert stack_lines("--cause", "hang", "--worker", "1", FIXTURE) == [
        "The process was sleeping in hrtimer_nanosleep.",
        "Current thread (most recent call first):",
        '  File "/home/user/project/train.py", line 18 in fetch_embeddings',
        '  File "/home/user/project/train.py", line 27 in add_features',
    ]
    assert stack_lines("--cause", "exception", FIXTURE) == [
        "Traceback (most recent call last):",
        '  File "/home/user/project/train.py", line 29, in add_features',
        '    raise ValueError("no label for node 2880")',
        "ValueError: no label for node 2880",
    ]


def test_stacks_keep_the_users_threads_and_our_frames_when_there_are_no_others(tmp_path):
    theirs = '  File "/app/prefetch.py", line 3 in fill'
    ours = '  File "/lib/steadyloader/_sampling/expand.py", line 9 in hop'  # as in release 0.2
    launch = '  File "/lib/multiprocess/process.py", line 108 in run'
    head = "Thread 0x7f (most recent call first):"
    log = Logbook().incident("hang", stacks=f"{head}\n{theirs}\n\n{head}\n{ours}\n{launch}\n")
    assert [line for line in stack_lines(log.save(tmp_path)) if "File" in line] == [theirs, ours]


@pytest.mark.parametrize("given", ["run.jsonl", "run.jsonl.2", "."])
def test_rotated_parts_are_read_in_order_whichever_is_named(tmp_path, given):
    for batch, name in enumerate(["run.jsonl.2", "run.jsonl.1", "run.jsonl"]):
        log = Logbook().incident("crash", batch=batch)
        del log.records[1]
        log.save(tmp_path, name)
    records = run("logs", "--json", tmp_path / given).records
    assert [record.get("batch", record["event"]) for record in records] == ["run", 0, 1, 2]


def test_the_default_is_the_run_that_wrote_last(tmp_path, monkeypatch):
    Logbook(START, program="long.py").samples(2000).save(tmp_path, "a.jsonl")
    Logbook(START + 10_000, program="short.py").save(tmp_path, "b.jsonl")
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"time": 2 * START, "loss": 1}))
    (tmp_path / "empty.jsonl").touch()
    monkeypatch.setenv("STEADYLOADER_LOG_DIR", str(tmp_path))
    assert [r["program"] for r in run("logs", "--json", "--event", "run").records] == ["long.py"]


def test_a_directory_gives_the_ranks_of_one_job_merged_by_time(tmp_path):
    def save(name, start, rank, group="head:29500"):
        log = Logbook(START + start, rank, group=group, world_size=3).samples(3)
        return log.incident("hang", detail=name).samples(3).save(tmp_path, f"{name}.jsonl")

    save("earlier-job", -500, rank=2)
    save("other-group", 0, rank=2, group="head:29501")
    zero = save("zero", 2, rank=0)
    save("one", 1, rank=1)
    records = run("logs", "--json", "--cause", "hang", tmp_path).records
    assert [record["detail"] for record in records] == ["one", "zero"]
    assert "rank 1  loader 1  hang" in run("logs", tmp_path).out
    assert "train.py, 2 of 3 ranks on far" in run("report", tmp_path).out
    assert len(run("logs", "--json", "--cause", "hang", zero).records) == 1
