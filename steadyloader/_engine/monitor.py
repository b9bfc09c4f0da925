"""Writes what happens in a pool to the watchdog log."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path
from typing import Any

import psutil

from steadyloader._engine.counters import Counters
from steadyloader._log.logfile import LogFile
from steadyloader._log.recorder import Recorder
from steadyloader._memory.shared import Arena
from steadyloader._pool import linux
from steadyloader._pool.client import Pool
from steadyloader._pool.messages import Incident, Limits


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
        self.arena: Arena | None = arena
        self.pool: Pool | None = None
        self._last = time.monotonic(), counters.batches, counters.wait_seconds
        self.recorder = Recorder(log, loader, rank, self.sample)
        self.recorder.record(
            "pool_started", description=description, settings=dataclasses.asdict(limits)
        )

    def flush(self) -> None:
        self.recorder.flush()

    def batch_failed(self, incident: dict[str, Any]) -> None:
        self.recorder.record("incident", **incident)
        self.recorder.flush()

    def close_pool(self) -> None:
        if self.pool is None:
            return
        self.recorder.sampling = False  # The last sample must not be of a pool that is half gone.
        if self.pool.running:
            self.recorder.record("sample", **self.sample())
        self.pool.close()
        self.recorder.close(**self.counts())
        self.pool = self.arena = None

    def report(self, incident: Incident) -> None:
        counters = self._counters
        counters.restarts += incident.action in ("replaced", "recycled", "restarted")
        counters.retries += incident.retried + incident.facts.get("resubmitted", 0)
        counters.hedges += incident.action == "hedged"
        self.recorder.record("incident", **incident_fields(incident))

    def counts(self) -> dict[str, int]:
        names = "epoch", "batches", "skipped", "restarts", "retries", "hedges"
        return {name: getattr(self._counters, name) for name in names}

    def sample(self) -> dict[str, Any]:
        counters, pool, arena, now = self._counters, self.pool, self.arena, time.monotonic()
        since = counters.waiting_since
        waited = counters.wait_seconds + (max(0.0, now - since) if since else 0.0)
        then, batches_then, waited_then = self._last
        self._last = now, counters.batches, waited
        interval = max(now - then, 1e-3)
        roles: list[tuple[int | None, dict[str, Any]]] = [(os.getpid(), {"role": "trainer"})]
        queued = shared = 0
        if pool is not None and arena is not None:
            status = pool.status
            queued, shared = status.queued, pool.result_bytes + 512 * os.fstat(arena.fd).st_blocks
            roles.append((pool.supervisor_pid, {"role": "supervisor"}))
            roles.append((status.template, {"role": "template"}))
            for seat, pid, batches in status.workers:
                roles.append((pid, {"role": "worker", "worker": seat, "batches": batches}))
        processes = []
        for found, role in roles:
            with contextlib.suppress(psutil.Error, OSError):
                if (pid := found or 0) and (
                    memory := linux.private_bytes(Path(f"/proc/{pid}/status").read_bytes())
                ):
                    process = psutil.Process(pid)
                    usage = {"descriptors": process.num_fds(), "threads": process.num_threads()}
                    processes.append({**role, "pid": pid, "memory": memory, **usage})
        return {
            **self.counts(),
            "interval": round(interval, 3),
            "rate": round((counters.batches - batches_then) / interval, 3),
            "wait": round(min(max(waited - waited_then, 0.0), interval), 3),
            "queued": queued,
            "ready": counters.ready,
            "shared": shared,
            "processes": processes,
        }


def incident_fields(incident: Incident) -> dict[str, Any]:
    epoch, batch, step = incident.label or (None, None, None)
    return {
        "cause": incident.cause,
        "action": incident.action,
        "detail": incident.detail,
        "cost": round(incident.cost, 3),
        "worker": incident.worker,
        "pid": incident.pid,
        "epoch": epoch,
        "batch": batch,
        "step": step,
        "attempt": incident.attempt,
        "retried": incident.retried,
        "stacks": incident.stacks,
        **incident.facts,
    }
