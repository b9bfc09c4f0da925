import dataclasses
import json
import re
import subprocess
import sys

import pytest

from steadyloader._log import schema
from tests.log.logbook import FIXTURE
from tests.support import ROOT

COMMON = {field.name for field in dataclasses.fields(schema.Record)}


def documented(heading):
    """The names in backticks under the one heading of docs/log.md that contains `heading`."""
    sections = re.split(r"\n#+ ", (ROOT / "docs/log.md").read_text())
    (section,) = (each for each in sections if heading in each.partition("\n")[0])
    return set(re.findall(r"`(\w+)`", section))


def names(kind):
    return {field.name for field in dataclasses.fields(kind)}


@pytest.mark.parametrize("event", schema.EVENTS)
def test_the_docs_name_every_field_of_every_event(event):
    assert names(schema.EVENTS[event]) - COMMON - documented(f"`{event}`") == set()


def test_the_docs_name_the_common_fields_a_processes_fields_and_the_actions():
    assert COMMON - documented("Records") == {"raw"}
    assert names(schema.ProcessUsage) <= documented("`sample`")
    assert set(schema._ACTIONS) <= documented("`incident`")


def test_a_log_of_version_1_is_written_again_with_the_same_keys_and_values():
    lines = FIXTURE.read_text().splitlines()
    records = [schema.parse(line) for line in lines]
    assert {"run", "pool_started", "pool_closed", "incident", "sample"} == {
        record.event for record in records if type(record) is not schema.Record
    }
    for line, record in zip(lines, records, strict=True):
        stored = json.loads(line)
        if stored.get("stacks"):  # The reader drops the last newline.
            stored["stacks"] = stored["stacks"].removesuffix("\n")
        assert json.loads(schema.serialize(record)) == stored


def test_a_new_event_needs_only_its_class(monkeypatch):
    monkeypatch.setattr(schema, "EVENTS", dict(schema.EVENTS))

    @dataclasses.dataclass(kw_only=True)
    class GpuRecord(schema.Record):
        event: str = "gpu"
        busy: float | None = None

    line = schema.serialize(written := GpuRecord(busy=0.5)).decode()
    assert schema.parse(line) == dataclasses.replace(written, raw=line)
    assert schema.parse(line.replace('"busy":0.5', '"busy":"very"')).busy is None


def test_what_the_supervisor_imports_of_the_log_stays_light():
    code = "import sys, steadyloader._log.text; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert {name for name in loaded if "._log." in name} == {"steadyloader._log.text"}
    assert not {"torch", "numpy", "psutil", "rich"} & set(loaded)
