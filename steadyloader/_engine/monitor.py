"""Writes what happens in a pool to the watchdog log."""

import contextlib
import dataclasses
import os
import time
from typing import TypeVar

import psutil

from steadyloader._engine.counters import Counters
from steadyloader._log import schema
from steadyloader._log.logfile import LogFile
from steadyloader._log.processes import measure
from steadyloader._log.recorder import Recorder
from steadyloader._log.schema import IncidentRecord, ProcessUsage, SampleRecord
from steadyloader._memory.shared import Arena
from steadyloader._pool.client import Pool
from steadyloader._pool.messages import Incident, Limits

_Counted = TypeVar("_Counted", bound=schema.CountsRecord)


class Monitor:
    """Turns what the pool reports, and what /proc says, into records of the log."""

    def __init__(
        self,
        log: LogFile,
        loader: str,
        rank: int,
        description: str,
        limits: Limits,
        counters: Counters,
        arena: Arena,
    ) -> None:
        self._counters = counters
        self._arena: Arena | None = arena
        self.pool: Pool | None = None
        self._last = time.monotonic(), counters.batches, counters.wait_seconds
        self._recorder = Recorder(log, loader, rank, self._sample)
        self._recorder.record(
            schema.PoolStartedRecord(description=description, settings=dataclasses.asdict(limits))
        )

    def flush(self) -> None:
        self._recorder.flush()

    def batch_failed(self, incident: IncidentRecord) -> None:
        self._recorder.record(incident)
        self._recorder.flush()

    def close_pool(self) -> None:
        if self.pool is None:
            return
        self._recorder.sampling = False  # The last sample must not be of a pool that is half gone.
        if self.pool.running:
            self._recorder.record(self._sample())
        self.pool.close()
        self._recorder.close(self._with_counts(schema.PoolClosedRecord()))
        self.pool = self._arena = None

    def report(self, incident: Incident) -> None:
        record, counters = _incident_record(incident), self._counters
        counters.restarts += record.is_restart
        counters.retries += record.retried + (record.resubmitted or 0)
        counters.hedges += record.action == "hedged"
        self._recorder.record(record)

    def _with_counts(self, record: _Counted) -> _Counted:
        for name in "epoch", "batches", "skipped", "restarts", "retries", "hedges":
            setattr(record, name, getattr(self._counters, name))
        return record

    def _sample(self) -> SampleRecord:
        counters, pool, arena, now = self._counters, self.pool, self._arena, time.monotonic()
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
        )
        processes = [ProcessUsage(role="trainer", pid=os.getpid())]
        if pool is not None and arena is not None:
            status = pool.status
            sample.queued = status.queued
            sample.shared = pool.result_bytes + 512 * os.fstat(arena.fd).st_blocks
            processes.append(ProcessUsage(role="supervisor", pid=pool.supervisor_pid))
            processes.append(ProcessUsage(role="template", pid=status.template))
            for number, pid, done in status.workers:
                processes.append(ProcessUsage(role="worker", worker=number, batches=done, pid=pid))
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):  # It may have just ended.
                if process.pid and (usage := measure(process, psutil.Process(process.pid))).memory:
                    sample.processes.append(usage)
        return self._with_counts(sample)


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
