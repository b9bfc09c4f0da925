"""The examples, on generated files in the formats of the real data."""

import subprocess
import sys

import numpy as np
import scipy.sparse

from tests.support import ROOT


def run(example, *arguments, status=0):
    command = [sys.executable, str(ROOT / "examples" / example), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return (result.stderr if status else result.stdout).splitlines()[-1]


def test_acm_learns_from_the_neighbours(tmp_path):
    assert run("acm.py", tmp_path, status=2).endswith("has no labels.npy")
    rng, papers = np.random.default_rng(0), np.arange(1800)
    np.save(tmp_path / "labels.npy", (papers % 3).astype(float))
    likely = np.arange(30) % 3 == papers[:, None] % 3
    words = 1e-9 * (rng.random((1800, 30)) < 0.3 + 0.1 * likely)
    scipy.sparse.save_npz(tmp_path / "p_feat.npz", scipy.sparse.csr_matrix(words))
    for name, count in ("pa.txt", 60), ("ps.txt", 6):
        np.savetxt(tmp_path / name, np.stack([papers, papers % count], 1), "%d", "\t")
    assert float(run("acm.py", tmp_path).split()[-1]) > 0.85  # A paper's own words give 0.55.


def test_movielens_learns_that_films_are_rated_when_they_are_new(tmp_path):
    rng, days = np.random.default_rng(0), np.arange(6000) // 6
    rows = zip(
        rng.integers(50, size=6000), days // 5 + rng.integers(3, size=6000), days, strict=True
    )
    lines = [f"{user},{movie},4.0,{86400 * day}" for user, movie, day in rows]
    (tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId,rating,timestamp", *lines]))
    assert float(run("movielens.py", tmp_path, "--workers=0").split()[-1]) > 0.9


def test_lightning_resumes_to_the_same_weights(tmp_path):
    whole = run("lightning_resume.py", tmp_path / "whole", "--workers=0")
    assert "step 50:" in run("lightning_resume.py", tmp_path, "--steps=50", "--workers=0")
    assert run("lightning_resume.py", tmp_path) == whole and "step 128:" in whole


def test_the_demo_replaces_two_workers_and_changes_no_batch():
    command = [sys.executable, "-m", "stress", "demo"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert "was killed by SIGKILL" in result.stderr and "in sleep" in result.stderr
    assert "Faults fired: 2. Workers replaced: 2." in result.stdout
    assert float(result.stdout.split("Test accuracy: ")[1].split()[0]) > 0.9
