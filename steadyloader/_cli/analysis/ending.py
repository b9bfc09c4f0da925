"""Is the run still going, did it end cleanly, or was it killed? And what was it doing last?"""

import itertools
from collections import defaultdict
from enum import Enum

from steadyloader._cli.analysis.faults import source_line
from steadyloader._cli.analysis.findings import Finding, Level
from steadyloader._cli.analysis.history import History, TrainerHistory
from steadyloader._cli.words import clipped, duration, moment, numbered, sentence
from steadyloader._errors import STALL_STATUS
from steadyloader._log.processes import on_this_host, seems_alive
from steadyloader._log.pruning import LIVE_SECONDS
from steadyloader._log.schema import CRASH_SIGNALS, IncidentRecord, SignalRecord
from steadyloader._log.text import at_line, short_line

# A log that ends after this long without a batch is reported as ending in a stall.
MIN_STALL_WAIT = 10.0  # seconds inside `next()`
MIN_STALL_IDLE = 60.0  # seconds outside `next()`; a checkpoint often takes less
MAX_ERROR_TO_END = 10.0  # An error within this many seconds of the end is taken as its cause.
# A signal counts as fatal if the log ends within this many seconds. It need not be the last record,
# because the log's thread can go on writing while the signal handler runs.
MAX_SIGNAL_TO_END = 1.0
# A rank's abort is looked for in this many last incidents, since other ranks may log more after it.
MAX_LAST_INCIDENTS = 1000


class RunState(Enum):
    """How a trainer ended, or that it has not. The order matters: the worst state is first."""

    CRASHED = "crashed"
    ABORTED = "was ended by on_stall"
    KILLED = "was killed"
    DIED = "died of an exception"
    FAILED = "ended after an error"
    INTERRUPTED = "was interrupted"
    SILENT = "is alive, but its log has stopped"
    RUNNING = "is still running"
    EXITED = "ended by calling sys.exit()"
    STOPPED = "was stopped at the end of the soak"
    CLEAN = "ended cleanly"

    @property
    def over(self) -> bool:
        return self not in (RunState.RUNNING, RunState.SILENT)

    @property
    def is_abrupt(self) -> bool:
        return self in (RunState.CRASHED, RunState.ABORTED, RunState.KILLED)


_FINE = RunState.CLEAN, RunState.RUNNING, RunState.STOPPED


def fatal_signal(trainer: TrainerHistory) -> SignalRecord | None:
    """Return the last signal, unless the trainer went on after it."""
    last = trainer.signals[-1] if trainer.signals else None
    return last if last and trainer.last_time - last.time < MAX_SIGNAL_TO_END else None


def state_of(trainer: TrainerHistory, incidents: list[IncidentRecord], now: float) -> RunState:
    if any(
        i.action == "aborted" and i.rank == trainer.rank for i in incidents[-MAX_LAST_INCIDENTS:]
    ):
        return RunState.ABORTED
    alive, signal = seems_alive(trainer.header, trainer.last_time, now), fatal_signal(trainer)
    is_seen_alive = alive and on_this_host(trainer.header)
    if signal and signal.detail in CRASH_SIGNALS and not is_seen_alive:
        return RunState.CRASHED
    if trainer.is_stopped_by_soak and not is_seen_alive:
        return RunState.STOPPED
    if trainer.exit is not None and trainer.exit.detail == "SystemExit":
        return RunState.FAILED if _last_error(trainer, incidents) else RunState.EXITED
    if trainer.exit is not None:
        return RunState.INTERRUPTED if trainer.exit.detail == "KeyboardInterrupt" else RunState.DIED
    if signal and signal.time >= trainer.last_time and not is_seen_alive:
        return RunState.KILLED
    # A trainer that logs signals also writes `finished`, so without that record it did not finish.
    lacks_its_end = trainer.header and trainer.header.logs_signals and not trainer.has_finished
    if (
        (trainer.open_loaders and not trainer.has_finished)
        or not trainer.loaders
        or (lacks_its_end and not is_seen_alive)
    ):
        if not alive:
            return RunState.KILLED
        return RunState.RUNNING if now - trainer.last_time < LIVE_SECONDS else RunState.SILENT
    if is_seen_alive:
        return RunState.RUNNING
    return RunState.FAILED if _last_error(trainer, incidents) else RunState.CLEAN


def find_ending(history: History, now: float) -> list[Finding]:
    groups = defaultdict(list)
    for trainer in history.trainers.values():
        groups[state_of(trainer, history.incidents, now)].append(trainer)
    findings = []
    for state in filter(groups.__contains__, RunState):
        trainers = groups[state]
        who = "the run"
        if len(groups) > 1:
            who += f" on {numbered('rank', [trainer.rank for trainer in trainers])}"
        first = min(trainers, key=lambda trainer: trainer.last_time)
        details = _details(first, state, history.incidents, now)
        if len(trainers) > 1 and state not in (*_FINE, RunState.EXITED):
            details.insert(0, f"The log of rank {first.rank} stops first.")
        stalls = [(trainer.rank, text) for trainer in trainers if (text := describe_stall(trainer))]
        if state.over and state is not RunState.KILLED:
            stalls = []
        for rank, text in stalls[:4]:
            details.append(f"Rank {rank}: {text}" if history.distributed else text)
        if (stalls or state is RunState.SILENT) and not state.over:
            details.append("`py-spy dump --pid PID` shows where a live trainer is.")
        level = Level.FINE if state in _FINE else Level.PROBLEM
        if state in (RunState.INTERRUPTED, RunState.EXITED) or (stalls and level is Level.FINE):
            level = Level.NOTE
        signal = fatal_signal(first) if state in (RunState.CRASHED, RunState.KILLED) else None
        how = (
            f" {'with' if state is RunState.CRASHED else 'by'} {clipped(signal.detail)}"
            if signal
            else ""
        )
        how += at_line(signal.where) if signal else ""
        headline = sentence(clipped(f"{who} {state.value}{how}"))
        findings.append(Finding(level, headline, details, example=signal or first.exit))
    return findings


def describe_stall(trainer: TrainerHistory) -> str | None:
    """Describe a long time without a batch at the log's end, inside or outside `next()`."""
    for loader in trainer.open_loaders:
        stuck = itertools.takewhile(
            lambda interval: not interval.batches and interval.in_use, reversed(loader.intervals)
        )
        if (wait := sum(interval.wait for interval in stuck)) >= MIN_STALL_WAIT:
            first = "the first" if loader.starting else "a"
            return (
                f"At the last record, the trainer had waited {duration(wait)} for {first} batch "
                f"of {clipped(loader.name)}.{_last_seen(trainer)}"
            )
    uses = [
        next((interval.end for interval in reversed(loader.intervals) if interval.in_use), 0.0)
        for loader in trainer.loaders.values()
    ]
    if any(uses) and (idle := trainer.last_time - max(uses)) >= MIN_STALL_IDLE:
        return (
            f"At the last record, the trainer had asked for no batch for {duration(idle)}: it was "
            "busy or stuck outside these loaders, such as in the model or a collective."
            + _last_seen(trainer)
        )
    return _last_seen(trainer).strip() or None


def _last_seen(trainer: TrainerHistory) -> str:
    samples = [loader.sample for loader in trainer.open_loaders if loader.sample]
    last = max(samples, key=lambda sample: sample.time, default=None)
    if last is None or not last.where:
        return ""
    return f" It was last seen{clipped(at_line(last.where, last.source), 500)}."


def _details(
    trainer: TrainerHistory, state: RunState, incidents: list[IncidentRecord], now: float
) -> list[str]:
    last, silence = moment(trainer.last_time), duration(now - trainer.last_time)
    signal = fatal_signal(trainer)
    if state is RunState.CRASHED and signal:
        return [
            f"The trainer's own process failed in native code, at {last}.",
            *source_line(signal),
        ]
    if state is RunState.ABORTED:
        return [f"It was stuck (see Stalls), and exited with status {STALL_STATUS} at {last}."]
    if state is RunState.KILLED and signal:
        return [
            f"A scheduler, a launcher or a person sent that signal at {last}.",
            *source_line(signal),
        ]
    if state is RunState.STOPPED:
        return []
    received = [
        f"It had received {clipped(s.detail)} at {moment(s.time)}." for s in trainer.signals[-1:]
    ]
    return received + _other_details(trainer, state, incidents, last, silence)


def _other_details(
    trainer: TrainerHistory,
    state: RunState,
    incidents: list[IncidentRecord],
    last: str,
    silence: str,
) -> list[str]:
    if state is RunState.EXITED:
        return ["The log cannot know the status. Hydra, for one, exits so after an exception."]
    if (end := trainer.exit) is not None and state is not RunState.FAILED:
        place = f" at {clipped(short_line(end.where))}" if end.where else ""
        return [f"{clipped(end.detail, 400)}{place}.", *source_line(end)]
    if state is RunState.KILLED:
        copied = "" if on_this_host(trainer.header) else " Or this is a copy of a live log."
        if trainer.signals:
            return [
                f"Its log stops at {last}. Either its own handler for that signal ended it, or it "
                "was killed when the time to shut down was over."
            ]
        if trainer.header is not None and trainer.header.logs_signals:
            return [
                f"Its log stops at {last}, with no record of a crash or of a signal that ended it. "
                "That points to SIGKILL, from the out-of-memory killer (see `dmesg`), a scheduler "
                "or a person. A call of os._exit(), or a machine that went down, looks the same."
                + copied
            ]
        return [
            f"Its log stops at {last} with a loader still open, as after a signal from a "
            "scheduler, a user or the out-of-memory killer, or a crash of the trainer itself. If "
            "the job ran on well after that time, it was stuck in a call that holds the GIL."
            + copied
        ]
    if state is RunState.SILENT:
        return [
            f"Nothing was written for {silence}. The trainer is suspended, is stuck in a call that "
            "holds the GIL, or cannot write the log."
        ]
    if state is RunState.RUNNING:
        idle = "" if trainer.open_loaders else " No loader is open."
        return [f"Its last record is {silence} old.{idle}"]
    error = _last_error(trainer, incidents)
    return [f"{clipped(error.title)}: {clipped(error.describe(), 400)}."] if error else []


def _last_error(trainer: TrainerHistory, incidents: list[IncidentRecord]) -> IncidentRecord | None:
    """Return the error raised in the trainer just before its log ends, if no batch followed."""
    for incident in reversed(incidents):
        if incident.rank == trainer.rank and incident.action in ("raised", "gave_up"):
            went_on = any(
                interval.batches and interval.start >= incident.time
                for loader in trainer.loaders.values()
                for interval in loader.intervals
            )
            recent = trainer.last_time - incident.time < MAX_ERROR_TO_END
            return incident if recent and not went_on else None
    return None
