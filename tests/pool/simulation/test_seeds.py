"""The simulation over a fixed set of seeds, and its command line."""

from collections import Counter

from steadyloader._pool.policy.jobs import JobTable
from tests.pool.simulation.__main__ import main
from tests.pool.simulation.run import format_trace, simulate
from tests.pool.simulation.scenario import KINDS

SEEDS = range(120)
OUTCOMES = (
    *("result", "failed", "gave_up", "slow", "crash", "hang", "silent", "runaway", "exhausted"),
    *("memory_leak", "descriptor_leak", "start_failed", "start_hang", "bad_message"),
    *("template_lost", "template_frozen", "spare", "warned"),
)


def test_the_invariants_hold_through_every_kind_of_fault():
    fired, outcomes = Counter(), Counter()
    for seed in SEEDS:
        world = simulate(seed)
        fired.update(world.fired)
        outcomes.update(world.referee.outcomes)
    assert {kind: fired[kind] for kind in KINDS if fired[kind] < 3} == {}
    assert [outcome for outcome in OUTCOMES if not outcomes[outcome]] == []
    # A run that gives up says nothing about recovery.
    assert outcomes["gave_up"] < len(SEEDS) / 10


def test_a_seed_always_gives_the_same_run():
    first, again, other = (format_trace(simulate(seed, trace=None)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_long_run_counts_its_faults(capsys):
    assert main(["--seeds", "3", "--first", "20"]) == 0
    report = capsys.readouterr().out
    assert "3 seeds passed" in report
    assert all(kind in report for kind in KINDS)


def test_a_failure_prints_a_trace_and_the_command_that_replays_it(monkeypatch, capsys):
    monkeypatch.setattr(JobTable, "cancel", lambda self, number: 1 / 0)
    assert main(["--seconds", "60"]) == 1
    *trace, failure, command = capsys.readouterr().out.splitlines()
    assert "to policy Cancel" in trace[-1]
    assert "ZeroDivisionError" in failure
    assert main(command.partition("python -m tests.pool.simulation")[2].split()) == 1
    assert capsys.readouterr().out.splitlines()[-2] == failure
