"""Writing logs whose truth a test knows, and running the command on them."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
from typing import NamedTuple

from steadyloader._cli.main import main
from tests.support import ROOT

FIXTURE = ROOT / "tests" / "fixtures" / "log-v1.jsonl"
COMMAND = [sys.executable, "-m", "steadyloader"]
START = 1_700_000_000.0
MIB = 1 << 20


class Output(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def prose(self):
        """Without the line breaks and margins, which depend on the width."""
        return " ".join(self.out.split())

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
    return Output(status, out.getvalue(), err.getvalue())


@contextlib.contextmanager
def started(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], cwd=ROOT, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def process(role, memory=100 * MIB, descriptors=20, **fields):
    pid = {"trainer": 1, "supervisor": 2, "worker": 3}[role]
    return {"role": role, "pid": pid, "memory": int(memory), "descriptors": descriptors, **fields}


class Logbook:
    """A run on another host with the pool of loader 1 open. Only samples move its clock."""

    def __init__(self, start=START, rank=0, **header):
        self.now, self.rank, self.records, self.batches = start, rank, [], {}
        self.add("run", **{"host": "far", "pid": 1, "program": "train.py", **header}, loader=None)
        self.add("pool_started", description="SteadyLoader over 9 nodes")

    @classmethod
    def of_this_host(cls, start, pid=None):
        return cls(start, host=socket.gethostname(), pid=pid or os.getpid())

    def add(self, event, loader=1, **fields):
        name = f"loader {loader}" if isinstance(loader, int) else loader
        origin = {"loader": name, "rank": self.rank}
        self.records.append({"v": 1, "time": self.now, "event": event, **origin, **fields})
        return self

    def incident(self, cause, action="replaced", **fields):
        return self.add("incident", cause=cause, action=action, **fields)

    def sample(self, done=100, wait=0.0, processes=(), loader=1, seconds=10.0, tick=True):
        self.now += seconds if tick else 0
        total = self.batches[loader] = self.batches.get(loader, 0) + done
        pace = {"interval": seconds, "rate": done / seconds, "wait": wait}
        return self.add("sample", loader, epoch=0, batches=total, **pace, processes=list(processes))

    def samples(self, count, **fields):
        for _ in range(count):
            self.sample(**fields)
        return self

    def close(self, loader=1):
        return self.add("pool_closed", loader, epoch=0, batches=self.batches.get(loader, 0))

    def lines(self):
        return [json.dumps(record, separators=(",", ":")) + "\n" for record in self.records]

    def save(self, folder, name="run.jsonl"):
        (folder / name).write_text("".join(self.lines()))
        return folder / name

    def report(self, folder):
        output = run("report", self.save(folder))
        assert (output.status, output.err) == (0, "")
        return output.prose
