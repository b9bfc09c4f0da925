"""Writes what happens to a loader, and in its pools, to the watchdog log."""

import dataclasses
import functools
import os
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Protocol, TypeVar

import psutil

from steadyloader._errors import STALL_STATUS, raise_if_interrupt
from steadyloader._log import schema
from steadyloader._log.exits import watch_exit
from steadyloader._log.logfile import LogFile, log_file
from steadyloader._log.processes import measure
from steadyloader._log.recorder import Recorder, locate, who, write
from steadyloader._log.schema import IncidentRecord, ProcessUsage, Record, SampleRecord
from steadyloader._log.stacks import remember_sources, source_at
from steadyloader._memory.shared import Arena
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.messages import Incident, Limits, Status
from steadyloader._ranks import rank_and_world
from steadyloader._watch.counters import Counters
from steadyloader._watch.fatal_signals import log_signals, native_log
from steadyloader._watch.stalls import TrainerWatch

# Seconds between the log's samples. The interval grows with the pool's age, so short runs get some.
MIN_INTERVAL, MAX_INTERVAL = 1.0, 10.0

_Any = TypeVar("_Any", bound=Record)
_Counted = TypeVar("_Counted", bound=schema.CountsRecord)


class Identity(NamedTuple):
    """What tells a loader from the others of its process."""

    number: int
    name: str | None = None
    built_at: str | None = None


class WatchedPool(Protocol):
    status: Status

    @property
    def supervisor_pid(self) -> int | None: ...
    @property
    def running(self) -> bool: ...
    @property
    def has_work(self) -> bool: ...
    @property
    def result_bytes(self) -> int: ...
    def close(self) -> None: ...


@dataclass(eq=False)
class Section:
    """One pool's part of the log, `pool_started` to `pool_closed`. `num_workers=0` has one too."""

    file: LogFile
    has_pool: bool = False
    arena: Arena | None = None
    pool: WatchedPool | None = None


class Monitor:
    """Logs one loader's records. From `begin_epoch` to `close`, it keeps the log's thread alive."""

    def __init__(self, identity: Identity, counters: Counters) -> None:
        self.identity, self.counters, self._owner = identity, counters, os.getpid()
        self.file: LogFile | None = None
        self.stall_timeout: float | None = None
        self.aborts = False  # whether a stall ends the process
        self.where: str | None = None  # the trainer's line, while no batch comes or is asked for
        self._rank = 0
        native_log()
        self._recorder: Recorder | None = None
        self._sections: list[Section] = []
        self._opened_at = self._sample_at = 0.0
        self._last = 0.0, 0, 0.0  # the latest sample's time, batches and wait

    def begin_epoch(self, config: PoolConfig) -> None:
        self._rank, world_size = rank_and_world()
        self.file = log_file(config.watchdog.log_dir, self._rank, world_size)
        self.stall_timeout, self.aborts = (
            config.watchdog.stall_timeout,
            config.watchdog.on_stall == "abort",
        )
        log_signals(self.file)
        watch_exit(os.getpid())
        if self._recorder is None:
            self._recorder = _shared_recorder()
            self._recorder.put(remember_sources)
            _monitors[self] = None

    def open(self, description: str, limits: Limits, arena: Arena | None) -> Section:
        for section in [section for section in self._sections if not section.has_pool]:
            self.close_section(section)
        section = self._open(description, dataclasses.asdict(limits))
        section.has_pool, section.arena = True, arena
        return section

    def open_without_pool(self, description: str) -> None:
        for section in [s for s in self._sections if not s.has_pool and s.file is not self.file]:
            self.close_section(section)
        if not self._sections:
            self._open(description, {"workers": 0})

    def _open(self, description: str, settings: dict[str, object]) -> Section:
        assert self.file is not None
        now = self._opened_at = time.monotonic()
        self._sample_at = now + MIN_INTERVAL
        if not self._sections:
            self._last = now, self.counters.batches, self.counters.wait_seconds
        self.record(schema.PoolStartedRecord(description=description, settings=settings))
        self._sections.append(section := Section(self.file))
        return section

    def close_section(self, section: Section) -> None:
        try:
            # First, or the log's thread could sample a closing pool.
            self._sections.remove(section)
        except ValueError:
            return
        if self._owner != os.getpid():
            return
        if section.pool is None or section.pool.running:
            self.record(self._sample(section), section.file)
        if section.pool is not None:
            section.pool.close()
        self.record(self._with_counts(schema.PoolClosedRecord()), section.file)
        section.pool = section.arena = None
        self.flush()

    def close(self) -> None:
        for section in list(self._sections):
            self.close_section(section)
        _monitors.pop(self, None)
        self._recorder = None

    # Records

    def labelled(self, record: _Any) -> _Any:
        number, name, record.built_at = self.identity
        record.loader, record.number, record.rank = name or f"loader {number}", number, self._rank
        return record

    def abort(self, incident: IncidentRecord) -> NoReturn:
        """Log a stall and exit. It avoids `logging`, whose lock the stuck thread may hold."""
        try:
            locate(self.labelled(incident))
            if self.file is not None:
                self.file.write(incident)
            os.write(
                2,
                f"steadyloader: {who(incident)}: {incident.describe()}\n".encode(errors="replace"),
            )
            (flush := threading.Thread(target=sys.stdout.flush, daemon=True)).start()
            flush.join(1.0)
        finally:
            os._exit(STALL_STATUS)

    def record(self, record: Record, file: LogFile | None = None) -> None:
        self.labelled(record)
        if isinstance(record, IncidentRecord):
            self.counters.incidents[record.cause] += 1
        if (file := file or self.file) is None:
            return
        if (recorder := self._recorder) is None:  # An iterator has outlived `close()`.
            write(file, record)
        else:
            recorder.put(functools.partial(write, file, record))

    def flush(self) -> None:
        if (recorder := self._recorder) is not None:
            recorder.flush()

    def await_the_log(self) -> None:
        """Wait once for the log's file to begin, since a signal handler can only append to it."""
        if self.file is not None and not self.file.was_awaited:
            self.file.was_awaited = True
            self.flush()

    def report(self, incident: Incident) -> None:
        record, counters = _incident_record(incident), self.counters
        counters.restarts += record.is_restart
        counters.retries += record.retried + (record.resubmitted or 0)
        counters.hedges += record.action == "hedged"
        self.record(record)

    # Samples

    @property
    def pool_has_work(self) -> bool:
        return any(pool.has_work for section in list(self._sections) if (pool := section.pool))

    def sample_if_due(self, *, is_latest: bool) -> None:
        """Log a sample if one is due. Idle loaders without a pool, maybe hundreds, are left out."""
        now, counters = time.monotonic(), self.counters
        for section in self._sections[-1:] if now >= self._sample_at else ():
            age = now - self._opened_at
            self._sample_at = now + min(max(age / 30, MIN_INTERVAL), MAX_INTERVAL)
            is_idle = counters.batches == self._last[1] and counters.waiting_since is None
            if is_idle and section.pool is None and not is_latest:
                self._last = now, *self._last[1:]
            else:
                self.record(self._sample(section), section.file)

    def processes(self, section: Section | None = None) -> list[ProcessUsage]:
        """Measure the trainer, and the processes of this section's pool or else the latest's."""
        processes, measured = [(ProcessUsage(role="trainer", pid=os.getpid()), 0)], []
        sections = [section] if section else self._sections[-1:]
        for pool in filter(None, (each.pool for each in sections)):
            template, workers, _, inherited = pool.status
            processes.append((ProcessUsage(role="supervisor", pid=pool.supervisor_pid), 0))
            processes.append((ProcessUsage(role="template", pid=template), inherited))
            for number, pid, done in workers:
                worker = ProcessUsage(role="worker", worker=number, batches=done, pid=pid)
                processes.append((worker, inherited))
        for process, inherited in processes:
            try:
                if process.pid and (usage := measure(process, psutil.Process(process.pid))).memory:
                    usage.memory, usage.inherited = (
                        max(usage.memory - inherited, 0),
                        inherited or None,
                    )
                    measured.append(usage)
            except (psutil.Error, OSError) as error:  # The process may have just ended.
                raise_if_interrupt(error)  # An alarm's TimeoutError is an OSError too.
        return measured

    def _sample(self, section: Section) -> SampleRecord:
        counters, pool, arena, now = self.counters, section.pool, section.arena, time.monotonic()
        since = counters.waiting_since
        waited = counters.wait_seconds + (max(0.0, now - since) if since else 0.0)
        then, batches_then, waited_then = self._last
        self._last = now, counters.batches, waited
        interval = max(now - then, 1e-3)
        sample = SampleRecord(
            interval=round(interval, 3),
            rate=round((counters.batches - batches_then) / interval, 3),
            wait=round(min(max(waited - waited_then, 0.0), interval), 3),
            ready=counters.ready,
            where=self.where,
            source=source_at(self.where),
            processes=self.processes(section),
        )
        if pool is not None:
            sample.queued = pool.status.queued
            sample.shared = pool.result_bytes + (512 * os.fstat(arena.fd).st_blocks if arena else 0)
        return self._with_counts(sample)

    def _with_counts(self, record: _Counted) -> _Counted:
        for name in "epoch", "batches", "skipped", "restarts", "retries", "hedges":
            setattr(record, name, getattr(self.counters, name))
        return record


_monitors: dict[Monitor, None] = {}  # Unlike a set, a dict can be copied while a thread adds to it.
_recorders: "weakref.WeakValueDictionary[int, Recorder]" = weakref.WeakValueDictionary()  # by pid


def _shared_recorder() -> Recorder:
    if (recorder := _recorders.get(os.getpid())) is None:
        recorder = _recorders[os.getpid()] = Recorder(functools.partial(_tick, TrainerWatch()))
    return recorder


def _tick(watch: TrainerWatch) -> None:
    """The log's thread calls this regularly, to check for stalls and to log samples."""
    monitors = [monitor for monitor in _monitors.copy() if monitor._owner == os.getpid()]
    monitors.sort(key=lambda monitor: monitor.counters.used_at)
    try:
        watch.look_at(monitors)
        if monitors and (file := monitors[-1].file):  # The script may have set a handler since.
            log_signals(file)
    finally:
        for monitor in monitors:
            monitor.sample_if_due(is_latest=monitor is monitors[-1])


def _incident_record(incident: Incident) -> IncidentRecord:
    epoch, batch, step = incident.label or (None, None, None)
    return IncidentRecord(
        cause=incident.cause,
        action=incident.action,
        detail=incident.detail,
        cost=round(incident.cost, 3),
        worker=incident.worker,
        pid=incident.pid,
        epoch=epoch,
        batch=batch,
        step=step,
        attempt=incident.attempt,
        retried=incident.retried,
        stacks=incident.stacks,
        **incident.facts,
    )
