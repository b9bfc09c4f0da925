"""The errors that the trainer raises for what happened in the pool, and their messages."""

import contextlib
import shlex
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadyloader._errors import BatchFailedError, PoolFailedError, summary
from steadyloader._log.schema import IncidentRecord
from steadyloader._log.stacks import user_line
from steadyloader._log.text import printable, short_line
from steadyloader._pool.messages import Incident
from steadyloader._pool.worker.sampling_program import Raised

_ADVICE = (
    ". Reproduce it in this process with loader.replay(error.record), or go on without it with "
    'Watchdog(on_failure="skip"). '
)
_FORK_ADVICE = (
    "Workers are forks of the trainer; if your code cannot run in one, pass "
    'multiprocessing_context="spawn". '
)
_VERBS = {
    "hang": "hung",
    "silent": "froze its worker",
    "crash": "crashed its worker",
    "runaway": "ran away with memory",
    "exhausted": "exhausted its worker",
}


class WorkerTraceback(Exception):
    """Chained to an error as its cause, so that Python prints where the worker was."""

    is_outage = False  # The worker's verdict, since pickling drops the error's chain of causes.

    def __str__(self) -> str:
        lines = "\n".join(map(printable, self.args[0].splitlines()))
        return f"in the worker:\n{lines}"


def rebuilt(raised: Raised, load: Callable[[bytes], Any]) -> BaseException:
    """Return the user's exception with its own type, even if that does not survive pickling."""
    error: BaseException = RuntimeError(raised.summary)
    for form in raised.forms:
        with contextlib.suppress(Exception):
            value = load(form)
            if isinstance(value, tuple):
                kind, args, attributes = value
                value = kind.__new__(kind)
                value.args = args
                vars(value).update(attributes)
            error = value
            break
    (cause := WorkerTraceback(raised.traceback)).is_outage = raised.is_outage
    object.__setattr__(error, "__cause__", cause)
    return error


def _summarize(incidents: tuple[Incident, ...]) -> str:
    """Describe a batch's failed attempts.

    For example: "hung 3 times (timeouts 30, 60, 120 s), each time at train.py:57 in add_features".
    """
    phrases = []
    for cause, count in Counter(incident.cause for incident in incidents).items():
        these = [incident for incident in incidents if incident.cause == cause]
        if all("timeout" in incident.facts for incident in these):
            how = "timeouts " + ", ".join(f"{i.facts['timeout']:.3g}" for i in these) + " s"
        else:
            how = these[-1].detail
        times = "once" if count == 1 else f"{count} times"
        phrases.append(f"{_VERBS.get(cause, cause)} {times} ({how})")
    places = [user_line(incident.stacks or "") for incident in incidents]
    text = " and ".join(phrases)
    if last := places[-1]:
        always = "each time " if len(set(places)) == 1 else "the last time "
        text += f", {always if len(places) > 1 else ''}at {short_line(last)}"
    return printable(text)


def batch_failed(
    incidents: tuple[Incident, ...],
    record: dict[str, Any],
    seeds: list[object],
    log: Path,
    is_fork: bool,
) -> BatchFailedError:
    error = BatchFailedError(
        f"batch {record['batch']} {_summarize(incidents)}{_ADVICE}{_FORK_ADVICE * is_fork}"
        f"Stacks: steadyloader logs --stacks {shlex.quote(str(log))}",
        record,
        seeds,
        [incident.stacks for incident in incidents if incident.stacks],
    )
    if error.stacks:
        error.__cause__ = WorkerTraceback(error.stacks[-1])
    return error


def incident_of(error: Exception, record: dict[str, Any], skipped: bool) -> IncidentRecord:
    """Return the log's record of a batch that failed, and let `error` carry its `record`."""
    vars(error).setdefault("record", record)
    cause = error.__cause__
    if isinstance(error, BatchFailedError):
        kind, detail, stacks = "batch_failed", str(error).partition(_ADVICE)[0], None
    elif isinstance(cause, WorkerTraceback):
        kind, detail, stacks = "exception", summary(error), cause.args[0]
    else:
        kind, detail = "exception", summary(error)
        stacks = "".join(traceback.format_exception(error))
    return IncidentRecord(
        cause=kind,
        action="skipped" if skipped else "raised",
        detail=f"{detail} (skipping can desynchronise DDP)" if skipped else detail,
        epoch=record["epoch"],
        batch=record["batch"],
        stacks=stacks,
        record=record,
    )


def pool_failed(incident: Incident, log: Path, is_fork: bool) -> PoolFailedError:
    where, detail = user_line(stacks := incident.stacks or ""), incident.detail
    if stacks.startswith("Traceback") and (raised := stacks.splitlines()[-1]) not in detail:
        detail += f" on {raised}"
    error = PoolFailedError(
        printable(f"the pool gave up after {detail}")
        + (printable(f" at {short_line(where)}") if where else "")
        + ". The next iter() starts a new pool, and num_workers=0 needs none. "
        f"{_FORK_ADVICE * is_fork}Stacks: steadyloader logs --stacks {shlex.quote(str(log))}"
    )
    if incident.stacks:
        error.__cause__ = WorkerTraceback(incident.stacks)
    return error
