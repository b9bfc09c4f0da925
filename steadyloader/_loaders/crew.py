"""What runs for a loader with workers: its pool, its gather threads, and its writer of the log."""

import contextlib
import dataclasses
import os
import resource
import time
import weakref
from pathlib import Path
from typing import Any

import psutil

from steadyloader._loaders.preload import Preload
from steadyloader._loaders.tally import Tally
from steadyloader._memory.shared import Arena, File
from steadyloader._pool import linux
from steadyloader._pool.client import Pool
from steadyloader._pool.messages import Incident, Limits
from steadyloader._pool.threads import Threads
from steadyloader._watchdog.logfile import LogFile
from steadyloader._watchdog.recorder import Recorder
from steadyloader._watchdog.settings import Watchdog, parse_size

MOST_LEAKED_DESCRIPTORS = 256
MOST_GATHERERS = 8  # By then, memory bandwidth is the limit.


def limits_for(watchdog: Watchdog, workers: int, timeout: float) -> Limits:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    batch_timeout = watchdog.batch_timeout or timeout
    return Limits(
        workers=int(workers),
        batch_timeout=float(batch_timeout) if batch_timeout else None,
        heartbeat_interval=float(watchdog.heartbeat_interval),
        heartbeat_timeout=float(watchdog.heartbeat_timeout),
        start_timeout=float(watchdog.start_timeout),
        max_attempts=int(watchdog.max_attempts),
        hedge=watchdog.hedge,
        memory_growth=parse_size("max_memory_growth", watchdog.max_memory_growth),
        descriptor_growth=min(MOST_LEAKED_DESCRIPTORS, descriptors // 4),
        memory_ceiling=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2,
    )


class Staff:
    """The threads that a crew with this many workers needs. They can serve a later crew too."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        gatherers = min(workers, len(os.sched_getaffinity(0)), MOST_GATHERERS)
        self.gatherers = Threads("steadyloader-gather", gatherers)
        self.pool = Threads("steadyloader-pool", 1)

    def close(self) -> None:
        self.gatherers.close()
        self.pool.close()


class Crew:
    """Ends when it is closed, when nothing refers to it any more, or with the trainer."""

    def __init__(
        self,
        *,
        limits: Limits,
        preload: Preload,
        files: frozenset[File],
        log: LogFile,
        origin: tuple[str, int],
        description: str,
        tally: Tally,
        arena: Arena,
        staff: Staff,
    ) -> None:
        self.limits, self.preload, self.log, self.staff = limits, preload, log, staff
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # live iterators
        self.used_at = time.monotonic()
        monitor = _Monitor(tally, arena)
        self.recorder = monitor.recorder = Recorder(log, *origin, monitor.sample)
        self.recorder.record(
            "pool_started", description=description, settings=dataclasses.asdict(limits)
        )
        self.pool = monitor.pool = Pool(
            limits,
            ("steadyloader._loaders.preload", "warm_up", tuple(preload)),
            files,
            monitor.report,
            staff.pool,
        )
        self.close = weakref.finalize(self, _close, os.getpid(), monitor)


def _close(owner: int, monitor: "_Monitor") -> None:
    if owner != os.getpid() or monitor.pool is None:
        return
    monitor.recorder.sampling = False  # The last sample must not be of a pool that is half gone.
    if monitor.pool.running:
        monitor.recorder.record("sample", **monitor.sample())
    monitor.pool.close()
    monitor.recorder.close(**monitor.counts())
    monitor.pool = monitor.arena = None


class _Monitor:
    """Turns what the pool reports, and what /proc says, into records of the log."""

    recorder: Recorder

    def __init__(self, tally: Tally, arena: Arena) -> None:
        self._tally = tally
        self.arena: Arena | None = arena
        self.pool: Pool | None = None
        self._last = time.monotonic(), tally.batches, tally.wait_seconds

    def report(self, incident: Incident) -> None:
        tally = self._tally
        tally.restarts += incident.action in ("replaced", "recycled", "restarted")
        tally.retries += incident.retried + incident.facts.get("resubmitted", 0)
        tally.hedges += incident.action == "hedged"
        self.recorder.record("incident", **incident_fields(incident))

    def counts(self) -> dict[str, int]:
        names = "epoch", "batches", "skipped", "restarts", "retries", "hedges"
        return {name: getattr(self._tally, name) for name in names}

    def sample(self) -> dict[str, Any]:
        tally, pool, arena, now = self._tally, self.pool, self.arena, time.monotonic()
        since = tally.waiting_since
        waited = tally.wait_seconds + (max(0.0, now - since) if since else 0.0)
        then, batches_then, waited_then = self._last
        self._last = now, tally.batches, waited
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
            "rate": round((tally.batches - batches_then) / interval, 3),
            "wait": round(min(max(waited - waited_then, 0.0), interval), 3),
            "queued": queued,
            "ready": tally.ready,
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
