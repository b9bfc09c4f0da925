import codecs
import copy
import gzip
import json

import pytest

from tests.log.logbook import FIXTURE, Logbook, process, run

COMMANDS = ["logs", "report", "top"]
HOSTILE = "\x1b[2J\x9b31m\u202e[bold]x[/red] :fire: $\\frac$ <script>&\nforged\ud800"


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\n\n").rstrip().encode(),
        lambda text: b"\0" * 64 + text.encode(),
    ],
    ids=["utf-8-bom", "utf-16-crlf", "utf-16-be", "crlf", "blank-lines-no-end", "nuls"],
)
def test_a_resaved_log_reads_the_same(tmp_path, resave):
    (tmp_path / "run.jsonl").write_bytes(resave(FIXTURE.read_text()))
    assert run("logs", "--samples", tmp_path) == run("logs", "--samples", FIXTURE)


@pytest.mark.parametrize("command", COMMANDS)
def test_cut_lines_are_skipped_and_counted(tmp_path, command):
    lines = Logbook().sample().incident("hang", where="a.py:1 in f").sample().lines()
    path = tmp_path / "run.jsonl"
    path.write_text(
        "".join([*lines[:2], lines[2][:70], "\n", "[" * 9999, "\n", lines[3], lines[4][:70]])
    )
    output = run(command, path)
    assert (output.status, output.err) == (
        0,
        "steadyloader: skipped 3 lines that could not be read\n",
    )
    assert "a.py:1 in f" in output.out


def test_what_a_later_release_adds_is_shown(tmp_path):
    log = Logbook().add("gpu_sample", busy=0.5).incident("meteor", "dodged", detail="hit", size=3)
    output = run("logs", log.save(tmp_path))
    assert output.err == ""
    assert "gpu_sample busy=0.5" in output.prose
    assert "meteor hit; dodged" in output.prose
    assert run("logs", "--json", tmp_path).records == log.records
    assert "meteor, once (dodged)." in log.report(tmp_path)


@pytest.mark.parametrize("wrong", [None, "x", [1], {"a": 1}, True, -1, 0, 10**400, float("nan")])
def test_a_field_of_any_wrong_type_costs_no_other_record(tmp_path, wrong):
    kinds = {}
    for record in map(json.loads, FIXTURE.read_text().splitlines()):
        kinds[record.get("cause", record["event"])] = record
    log = Logbook(start=kinds["run"]["time"])
    for record in kinds.values():
        log.records += [{**record, name: wrong} for name in record if name != "v"]
    for name in kinds["sample"]["processes"][-1]:
        log.records.append(copy.deepcopy(kinds["sample"]))
        log.records[-1]["processes"][-1][name] = wrong
    log.now += 60
    path = log.incident("crash", where="whole.py:1 in f").save(tmp_path)
    for command in ["logs", "--samples", "--stacks"], ["report"], ["top"]:
        output = run(*command, path)
        assert output.status == 0
        assert "whole.py:1 in f" in output.out


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"epoch,loss\n1,0.5\n", "is not a watchdog log"),
        (b'{"time": 1, "event": "click"}', "is not a watchdog log"),
        (gzip.compress(FIXTURE.read_bytes(), mtime=0), "is not a watchdog log"),
        (b'{"v":2,"time":1,"event":"run"}\n', "is in version 2 of the log format"),
    ],
    ids=["missing", "empty", "csv", "other-json", "gzip", "newer"],
)
def test_what_cannot_be_read_gets_one_clear_line(tmp_path, command, content, message):
    path = tmp_path / "run.jsonl"
    if content is not None:
        path.write_bytes(content)
    output = run(command, path)
    assert (output.status, output.out, output.err.count("\n")) == (1, "", 1)
    assert output.err.startswith(f"steadyloader: {path} {message}")


def test_without_a_log_the_message_says_where_it_looked(tmp_path, monkeypatch):
    assert f"{tmp_path} holds no readable watchdog log" in run("logs", tmp_path).err
    monkeypatch.setenv("STEADYLOADER_LOG_DIR", str(tmp_path / "none"))
    assert f"no log in {tmp_path / 'none'} yet" in run("logs").err


def hostile_log():
    log = Logbook(program=HOSTILE, host=HOSTILE, versions={HOSTILE: HOSTILE})
    log.add("pool_started", HOSTILE, description=HOSTILE).add(HOSTILE, **{HOSTILE: HOSTILE})
    workers = [process("worker", worker=0, batches=1), {**process("trainer"), "role": HOSTILE}]
    log.samples(3, loader=HOSTILE, wait=5, processes=workers)
    text = dict.fromkeys(["loader", "detail", "where", "kernel", "stacks"], HOSTILE)
    for cause in "hang", "exception", "memory_leak", HOSTILE:
        log.incident(cause, HOSTILE, **text, record={})
    return log


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("command", [["logs", "--stacks", "--samples"], ["report"], ["top"]])
def test_text_from_the_log_stays_text_on_the_terminal(tmp_path, monkeypatch, command, terminal):
    if terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
    output = run(*command, hostile_log().save(tmp_path))
    assert (output.status, "\x1b[" in output.out) == (0, terminal)
    assert r"\x1b[2J\x9b31m\u202e[bold]x[/red] :fire:" in output.prose
    assert not any(raw in output.out for raw in ("\x1b[2J", "\x9b", "\u202e", "\nforged"))


def test_json_escapes_what_an_editor_has_left_raw(tmp_path):
    path = Logbook().incident("hang", detail="?").save(tmp_path)
    path.write_text(path.read_text().replace("?", "\x9b\u2028"), encoding="utf-8")
    output = run("logs", "--json", path)
    assert output.out.isascii()
    assert output.records[-1]["detail"] == "\x9b\u2028"
