"""A script with its transforms in their own module, as `project/` has them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import PYTHONPATH

STATE = [[99.0, 1.0], -49_999, 3, 0.5, 7, 11]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home") / "my-packages" / "project"
    shutil.copytree(Path(__file__).with_name("project"), folder)
    paths = {
        "PYTHONPATH": f"{PYTHONPATH}:{folder}/site-packages",
        "STEADYLOADER_LOG_DIR": str(folder),
    }
    command = [sys.executable, "train.py", "--p", "0.5"]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | paths, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder, json.loads((folder / "results.json").read_text()), done.stdout


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("module state", STATE),
        ("through the module", STATE),
        ("all globals", 5),
        ("ornate", [4, 55, "a number", "blue", ["ornate"], True, False]),
        ("arguments", [0.5, ["--p", "0.5"]]),
        ("writes", "A user's"),
        ("imports_inside", [5, 5]),
        ("imports_for_the_first_time", 5),
        ("dispatches", 13),
        ("uses_a_library", [22, "default", "patched"]),
        ("variables", [None, "set", "torch.float32"]),
        ("later variables", ["late", None, "torch.float64"]),
        ("remembers", [True, "train"]),
        ("looks_around", [["Crop"], 17]),
        ("process settings", [0o027, "09", 5000]),
        ("edited file", [5, 5]),
        ("reloaded", [6, "edited"]),
    ],
)
def test_a_worker_gives_what_the_trainer_gives(project, case, expected):
    right = {"value": expected, "without workers": expected, "in a worker": True, "warnings": []}
    assert project[1][case] == right


def test_random_functions_imported_by_name_follow_the_batch(project):
    draws = project[1]["draws"]
    assert draws["value"] == draws["without workers"] and draws["in a worker"]
    assert draws["warnings"] == []


def test_a_global_that_cannot_be_pickled_matters_only_if_it_is_used(project):
    queries = project[1]["queries"]
    assert (queries["value"], queries["in a worker"]) == (7, False)
    (warning,) = queries["warnings"]
    assert "runs in the trainer" in warning and "sqlite3.Connection" in warning


def test_no_import_is_repeated_and_the_users_logs_are_kept(project):
    folder, _, output = project
    assert output == "toolkit imported\n"
    notes = ["before", "from a batch", "from a batch", "after"]
    assert (folder / "notes.txt").read_text().splitlines() == notes
    lines = (folder / "run.log").read_text().splitlines()
    assert [line for line in lines if "steadyloader" not in line][:2] == ["logged in a batch"] * 2


def test_a_counter_that_no_transform_reads_reloads_no_worker(project):
    assert project[1]["restarted by a counter"] is False and project[1]["restarts"] == 1
