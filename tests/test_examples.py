"""The examples, on generated files in the formats of the real data."""

import logging
import runpy
import sys

import numpy as np
import pytest
import scipy.sparse
import torch

from tests.support import ROOT


@pytest.fixture(autouse=True)
def settings_as_before():
    """The scripts run in this process, which saves each of them the import of torch."""
    threads, level = torch.get_num_threads(), logging.getLogger("steadyloader").level
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    logging.getLogger("steadyloader").setLevel(level)


@pytest.fixture
def run(monkeypatch, capsys):
    def last_line(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-1]

    return last_line


def test_acm_learns_from_the_neighbours(tmp_path, run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("acm.py", tmp_path)
    assert capsys.readouterr().err.endswith("has no labels.npy\n")
    rng, papers = np.random.default_rng(0), np.arange(1800)
    np.save(tmp_path / "labels.npy", (papers % 3).astype(float))
    likely = np.arange(30) % 3 == papers[:, None] % 3
    words = 1e-9 * (rng.random((1800, 30)) < 0.3 + 0.1 * likely)
    scipy.sparse.save_npz(tmp_path / "p_feat.npz", scipy.sparse.csr_matrix(words))
    for name, count in ("pa.txt", 60), ("ps.txt", 6):
        np.savetxt(tmp_path / name, np.stack([papers, papers % count], 1), "%d", "\t")
    assert float(run("acm.py", tmp_path).split()[-1]) > 0.85  # A paper's own words give 0.55.


def test_movielens_learns_that_films_are_rated_when_they_are_new(tmp_path, run):
    rng, days = np.random.default_rng(0), np.arange(6000) // 6
    rows = zip(
        rng.integers(50, size=6000), days // 5 + rng.integers(3, size=6000), days, strict=True
    )
    lines = [f"{user},{movie},4.0,{86400 * day}" for user, movie, day in rows]
    (tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId,rating,timestamp", *lines]))
    assert float(run("movielens.py", tmp_path, "--workers=0").split()[-1]) > 0.9


def test_imported_tables_give_back_the_best_films_raw_ids(tmp_path, run):
    pairs = [(u, m) for u in range(60) for m in range(100) if u or m % 2]
    lines = [f"{u + 7},{10 * m},{5 if m in (2, 40, 64) else 2 + m % 2},0" for u, m in pairs]
    (tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId,rating,timestamp", *lines]))
    words = run("import_tables.py", tmp_path, tmp_path / "out", "--workers=0", "--epochs=8").split()
    assert words[2] == "7," and sorted(words[-3:]) == ["20", "400", "640"]


def test_the_knowledge_graphs_missing_facts_are_found(run):
    assert float(run("knowledge_graph.py", "--workers=0", "--epochs=4").split()[-1]) > 0.85


def test_relational_predicts_churn_from_past_orders_alone(run):
    # Guessing gives 0.5. A model that saw the orders to come would be right every time.
    assert 0.75 < float(run("relational.py", "--workers=0", "--epochs=2").split()[-1]) < 0.97


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_resumes_to_the_same_weights(tmp_path, run):
    whole = run("lightning_resume.py", tmp_path / "whole", "--workers=0")
    assert "step 50:" in run("lightning_resume.py", tmp_path, "--steps=50", "--workers=0")
    assert run("lightning_resume.py", tmp_path) == whole and "step 128:" in whole


def test_the_demo_replaces_two_workers_and_changes_no_batch(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["stress", "demo"])
    monkeypatch.setattr("stress.demo.EPOCHS", 2)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])  # So that the demo adds its own.
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("stress", run_name="__main__")
    out, err = capsys.readouterr()
    assert "was killed by SIGKILL" in err and "in sleep" in err
    assert "Faults fired: 2. Workers replaced: 2." in out
    assert float(out.split("Test accuracy: ")[1].split()[0]) > 0.9
