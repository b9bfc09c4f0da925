"""Telling runs apart: in a directory, in a joined file, and when old ones are deleted."""

import json
import os
import time

from steadyloader._log import pruning
from tests.log.logbook import FIXTURE, START, Logbook, run

JOB = {"group": "head:1", "world_size": 2}


def test_the_newest_log_is_said_to_be_of_an_earlier_run(tmp_path):
    Logbook(time.time() - 7200).close().save(tmp_path)
    assert "its run ended 2 h ago. If you have run anything since, this is an earlier run" in (
        run("report", tmp_path).prose
    )
    Logbook.of_this_host(time.time()).save(tmp_path, "live.jsonl")
    assert "earlier run" not in run("report", tmp_path).prose


def test_joined_logs_are_read_as_their_runs(tmp_path):
    killed = Logbook(START, pid=1).samples(3).incident("crash", where="a.py:1 in f")
    ranks = [Logbook(START + 100 + r, r, pid=2 + r, **JOB).samples(3).close() for r in (0, 1)]
    header, *clean = Logbook(START + 200, pid=4).samples(4).close().lines()
    rotated = [header, *clean[3:], header, *clean[:3]]  # as `cat NAME.jsonl*` orders its parts
    lines = [*rotated, *ranks[0].lines(), *killed.lines(), *ranks[1].lines()]
    (path := tmp_path / "all.jsonl").write_text("".join(lines))
    runs = json.loads(run("report", "--json", path).out)["runs"]
    assert [(each["title"], each["findings"][0]["headline"]) for each in runs] == [
        ("train.py, pid 1 on far", "The run was killed."),
        ("train.py, 2 ranks on far", "The run ended cleanly."),
        ("train.py, pid 4 on far", "The run ended cleanly."),
    ]
    report = run("report", path).prose
    assert "Run 3 of 3 in this file" in report and report.count("1 crash at") == 1
    assert "pid 4 on far The run ended cleanly" in run("top", path).prose


def test_a_rank_killed_before_a_slower_one_wrote_belongs_to_its_job(tmp_path):
    def titles(*starts):
        lines = [
            line
            for pid, (start, rank) in enumerate(starts, 1)
            for line in Logbook(START + start, rank, pid=pid, **JOB).lines()
        ]
        (path := tmp_path / "all.jsonl").write_text("".join(lines))
        return [each["title"] for each in json.loads(run("report", "--json", path).out)["runs"]]

    whole, half = "train.py, 2 ranks on far", "train.py, 1 of 2 ranks on far"
    assert titles((0, 1), (3, 0)) == [whole]
    assert titles((0, 1), (300, 0)) == [half, half]
    assert titles((0, 0), (0, 1), (3, 0)) == [whole, half]  # A quick restart takes no earlier rank.


def test_a_requeued_job_of_many_ranks_keeps_the_crashed_one_whole(tmp_path, monkeypatch):
    def job(start, world_size=128):
        for rank in range(world_size):
            log = Logbook(start, rank, group="head:1", world_size=world_size)
            path = log.save(tmp_path, f"run-20250101-000000-node-{int(start)}{rank}.jsonl")
            os.utime(path, (start + 10, start + 10))

    for start in START, START + 1000, time.time():
        job(start)
    pruning.prune(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3 * 128
    monkeypatch.setattr(pruning, "MAX_DIRECTORY_BYTES", 1000)
    pruning.prune(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2 * 128
    assert not list(tmp_path.glob(f"*-{int(START)}*"))


def test_programs_get_the_findings_and_a_status(tmp_path):
    output = run("report", "--json", "--check", FIXTURE)
    report = json.loads(output.out)
    assert (output.status, report["version"], report["problems"]) == (3, 1, 4)
    hang = next(f for f in report["runs"][0]["findings"] if f["section"] == "hangs")
    assert hang["level"] == "problem" and hang["where"].endswith("train.py:18 in fetch_embeddings")
    assert run("report", "--check", Logbook().samples(3).close().save(tmp_path)).status == 0
