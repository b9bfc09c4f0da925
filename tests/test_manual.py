"""The manual against the code: its examples run, and it leaves out no name, command or message."""

import ast
import re
import runpy
import shlex
import sys
import time

import pytest
import torch_geometric

import steadyloader
from steadyloader._cli.arguments import build_parser
from steadyloader._soak import command as soak
from tests.log.logbook import run
from tests.support import ROOT, run_script

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
GENERATOR = runpy.run_path(str(ROOT / "docs/site/generate.py"))
STALE = "is out of date: run `make reference`, and commit the result"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_a_pages_examples_run_from_top_to_bottom(page, tmp_path, monkeypatch):
    if "steadyloader.install()" in "".join(blocks(page, "python")):
        output, errors = run_script(tmp_path, "\n".join(blocks(page, "python")))
        assert "restarts=0" in output and "without supervision. Wrap" not in errors
        return
    monkeypatch.chdir(tmp_path)
    torch_geometric.seed_everything(0)  # FakeHeteroDataset draws its edge types with `random`.
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(block, names)
        for loader in [value for value in names.values() if hasattr(value, "memory_plan")]:
            assert isinstance(loader, type) or next(iter(loader)).num_edges
    names.clear()


@pytest.mark.parametrize(
    "block", [block for page in PAGES for block in blocks(page, "console") if "fixtures" in block]
)
def test_the_output_that_is_shown_is_the_real_one(block, monkeypatch):
    line, shown = block.split("\n", 1)
    monkeypatch.chdir(ROOT)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        printed = run(*shlex.split(line)[2:]).prose
    time.tzset()
    assert printed.split() == shown.split()


def test_every_command_line_is_understood(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_graph").mkdir()
    text = "".join(block for page in PAGES for block in blocks(page, "sh"))
    lines = [shlex.split(line, comments=True) for line in re.findall("(?m)^steadyloader .*", text)]
    for _, name, *words in lines:
        soak.parse(words) if name == "soak" else build_parser().parse_args([name, *words])
    assert {"run", "soak", "report", "logs"} <= {line[1] for line in lines}


def test_the_reference_has_every_public_name_and_command():
    listed = re.findall(r"(?m)^### `(\w+)`", PAGES["reference.md"])
    assert sorted(listed) == sorted(steadyloader.__all__)
    commands = re.findall(r"(?m)^    (\w+) ", build_parser().format_help())
    assert sorted(re.findall(r"(\w+) --help\n", PAGES["commands.md"])) == sorted(commands)


def test_the_reference_is_that_of_the_docstrings():
    assert PAGES["reference.md"] == GENERATOR["reference"](), f"docs/reference.md {STALE}"


@pytest.mark.skipif(
    sys.version_info[:2] != GENERATOR["HELP_PYTHON"], reason="argparse's layout differs by version"
)
def test_the_commands_page_is_their_help():
    assert PAGES["commands.md"] == GENERATOR["commands"](), f"docs/commands.md {STALE}"


def text_of(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or "…" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


# Only a bug of ours, or code that is never the user's, would see these.
INTERNAL = (
    *("has no attribute", "the policy cannot take", "message was garbled", "a planted"),
    *("shared memory ends inside", "a row of fan-outs", "only a ResultReader", "this numba would"),
)


def test_troubleshooting_has_every_error_and_warning_and_no_other():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("steadyloader/**/*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    cells = re.findall(r"(?m)^\| (`.*?`) \|", PAGES["troubleshooting.md"])
    quoted = re.findall("`(.*?)`", " ".join(cells))
    source = "\n".join(filter(None, map(text_of, nodes)))
    assert [words for words in quoted if words not in source] == []

    calls = [node for node in nodes if isinstance(node, ast.Call)]
    tells = (c for c in calls if re.search(r"(Error|warn|warning|say_once)$", ast.unparse(c.func)))
    messages = [text for call in tells for text in map(text_of, call.args) if text]
    worded = [text for text in messages if len(re.findall("[a-z]{2,}", text)) > 2]
    assert len(worded) > 150
    assert [text for text in worded if not any(w in text for w in (*quoted, *INTERNAL))] == []
