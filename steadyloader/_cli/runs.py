"""`steadyloader runs`: one line for each job in a log folder, the newest first."""

import os
import time
from pathlib import Path

from steadyloader._cli.analysis.diagnosis import diagnose
from steadyloader._cli.analysis.ending import RunState, fatal_signal, state_of
from steadyloader._cli.analysis.history import History
from steadyloader._cli.errors import tell
from steadyloader._cli.words import clipped, duration, moment
from steadyloader._log.reader import LogError, LogReader, find_jobs
from steadyloader._log.text import printable

# Reading a long log takes seconds, so each line is printed at once, in columns of a fixed width.
_COLUMNS = {
    "began": 19,
    "lasted": 11,
    "program": 22,
    "ended": 24,
    "problems": 8,
    "job": 10,
    "log": 0,
}
_ENDINGS = {
    RunState.KILLED: "killed",
    RunState.CRASHED: "crashed",
    RunState.ABORTED: "aborted in a stall",
    RunState.DIED: "exception",
    RunState.FAILED: "after an error",
    RunState.INTERRUPTED: "interrupted",
    RunState.SILENT: "alive, but silent",
    RunState.RUNNING: "still running",
    RunState.EXITED: "sys.exit()",
    RunState.STOPPED: "by the soak",
    RunState.CLEAN: "cleanly",
}


def show_runs(path: Path) -> None:
    jobs = find_jobs(path)
    _print(*_COLUMNS)
    for files in jobs:
        try:
            with LogReader(str(files[0]), files) as reader:
                for records in reversed(reader.jobs()):
                    (history := History()).extend(records)
                    _print(*_cells(history, files))
        except LogError as error:  # A log from a later release must not hide the other jobs.
            tell(error)


def _cells(history: History, files: list[Path]) -> list[str]:
    now, trainers = time.time(), list(history.trainers.values())
    states = {trainer: state_of(trainer, history.incidents, now) for trainer in trainers}
    worst = min(trainers, key=lambda trainer: list(RunState).index(states[trainer]))
    ending = _ENDINGS[states[worst]]
    if states[worst] in (RunState.CRASHED, RunState.KILLED) and (signal := fatal_signal(worst)):
        ending += f", {signal.detail}"
    elif worst.signals and states[worst] is not RunState.STOPPED:
        ending += f" after {worst.signals[-1].detail}"
    header = next((trainer.header for trainer in trainers if trainer.header), None)
    program = os.path.basename(header.program or "") if header else ""
    return [
        moment(history.start),
        duration(history.end - history.start),
        clipped(program or "-", 40) + (f", {len(trainers)} ranks" if len(trainers) > 1 else ""),
        clipped(ending, 40),
        str(diagnose(history, files, now).problems),
        clipped((header and header.job) or "-", 40),
        printable(files[sorted(history.trainers).index(worst.rank) % len(files)]),
    ]


def _print(*cells: str) -> None:
    columns = zip(cells, _COLUMNS.values(), strict=True)
    print("  ".join(cell.ljust(width) for cell, width in columns), flush=True)
