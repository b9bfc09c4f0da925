"""Opens every pool of this process to the soak: its workers take orders, and its pids are known.

It puts subclasses in the place of the engine's iterator and pool. No stage moves, and a pool
without user code still runs without torch, so what is soaked is what the script would run.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import itertools
import os
import time
from collections import deque
from pathlib import Path
from typing import Any

from steadyloader._engine import pool_handle, pool_keeper
from steadyloader._engine.iterator import EpochIterator
from steadyloader._engine.stages import BatchSource, Place, Plan, Stage
from steadyloader._loaders import client
from steadyloader._pool.client import Pool
from steadyloader._pool.link import SupervisorLink
from steadyloader._pool.messages import Status
from steadyloader._soak import channel
from steadyloader._soak.orders import Orders, SabotagedStage
from steadyloader._worker.preload import Preload
from steadyloader._worker.user_code import UserProgram

PUBLISH_INTERVAL = 0.25  # for a pool's count of batches; new pids are published at once
DISMISSED_KEPT = 256
_numbers = itertools.count()


def attach(iterator: type["ProbedIterator"]) -> None:
    vars(client)["EpochIterator"], vars(pool_handle)["Pool"] = iterator, ProbedPool
    vars(pool_keeper)["UserProgram"] = _SabotagedProgram
    orders()


@functools.cache
def scratch() -> Path:
    return Path(os.environ[channel.VARIABLE])


@functools.cache
def orders() -> Orders:
    return Orders(scratch())


class ProbedPool(Pool):
    """Its own thread publishes its state, so that a trainer which waits need not."""

    loader = log = ""
    batches, is_persistent = 0, False
    _start = None
    _published: channel.PoolState | None = None
    _published_at = 0.0

    @functools.cached_property
    def _key(self) -> str:
        return f"{os.getpid()}-{next(_numbers):09}"

    @functools.cached_property
    def _dismissed(self) -> deque[int]:
        return deque(maxlen=DISMISSED_KEPT)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "status" and self._start is None:  # A worker may be new while all are ending.
            self._dismiss(value)

    def _dismiss(self, status: Status) -> None:
        template = [status.template] * self.limits.forks_the_trainer
        for pid in [*template, *(pid for _, pid, _ in status.workers)] * self.limits.runs_user_code:
            if pid and pid not in self._dismissed:
                self._dismissed.append(pid)

    def _read(self, link: SupervisorLink, now: float) -> None:
        super()._read(link, now)
        self._publish(is_closed=False)

    def _drop_link(self) -> None:
        self._dismiss(self.status)  # A forked template is ended with its supervisor.
        self._publish(is_closed=not self.running)
        super()._drop_link()

    def _handle(self, request: str, subject: Any) -> bool:
        if request == "close":  # Its processes begin to end before the link is dropped.
            self._publish(is_closed=True)
        goes_on = super()._handle(request, subject)
        if request == "end":
            self._dismiss(self.status)
            self._publish(is_closed=False)
        return goes_on

    @property
    def _hang_timeout(self) -> float:
        """The batch that a fault hits may be at its second attempt, with twice the time."""
        learned = (times.deadline(2, is_patient=True) for times in self.job_times.values())
        return 2 * (self.limits.batch_timeout or 0) or round(max(learned, default=60.0))

    def _publish(self, *, is_closed: bool) -> None:
        last, limits, now = self._published, self.limits, time.monotonic()
        if last is not None and last.is_closed:
            return
        state = channel.PoolState(
            self.supervisor_pid,
            self.status.template,
            tuple(pid for _, pid, _ in self.status.workers),
            limits.workers if self._start or not limits.runs_user_code else 0,
            os.getpid(),
            self.loader,
            self.log,
            self.batches,
            max(limits.batch_timeout or 0, limits.start_timeout, limits.heartbeat_timeout),
            is_closed,
            limits.runs_user_code and not self.is_persistent,
            0.0 if limits.hedge else self._hang_timeout,
            tuple(self._dismissed),
        )
        is_due = now - self._published_at > PUBLISH_INTERVAL
        if last is None or state != (last if is_due else last._replace(batches=state.batches)):
            with contextlib.suppress(OSError):  # The soak may be over. That must not end the pool.
                channel.publish(scratch(), self._key, state)
                self._published, self._published_at = state, now


class ProbedIterator(EpochIterator):
    def __init__(self, source: BatchSource, *arguments: Any) -> None:
        _offer_stacks(os.getpid())
        super().__init__(_SabotagedSource(source), *arguments)

    def __next__(self) -> Any:
        batch = super().__next__()
        if (pool := self._probed_pool) is not None:
            monitor = self._runtime.monitor
            pool.loader, pool.log = self._name, str(monitor.file and monitor.file.path)
            pool.batches += 1
            pool.is_persistent = self._pool_config.persistent
        return batch

    @property
    def _name(self) -> str:
        number, name, built_at = self._runtime.monitor.identity
        place = f" ({os.path.basename(built_at.partition(' in ')[0])})" if built_at else ""
        return (name or f"loader {number}{place}")[:100]

    @property
    def _probed_pool(self) -> ProbedPool | None:
        pool = self._executor._pool if isinstance(self._executor, pool_handle.PoolUser) else None
        return pool if isinstance(pool, ProbedPool) else None


@functools.cache
def _offer_stacks(_pid: int) -> None:
    faulthandler.register(channel.stack_signal(), 2)


class _SabotagedProgram(UserProgram):
    def load(self, worker_id: int) -> Any:
        orders().at_start()
        return super().load(worker_id)


@dataclasses.dataclass(frozen=True)
class _SabotagedSource:
    source: BatchSource

    def __len__(self) -> int:
        return len(self.source)

    def is_current(self, plan: Plan) -> bool:
        return self.source.is_current(plan)

    def delivering(self, batch: object) -> None:
        self.source.delivering(batch)

    def close(self) -> None:
        self.source.close()

    def plan(self, fallback: str | None = None) -> Plan:
        plan = self.source.plan(fallback)
        preloads = plan.preloads | {Preload(SabotagedStage.__module__)}
        stages = _sabotaged(plan.stages)
        return dataclasses.replace(plan, stages=stages, preloads=preloads)


def _sabotaged(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    following = [*(stage.place for stage in stages[1:]), None]
    return tuple(
        stage._replace(function=SabotagedStage(stage.name, stage.function, orders()))
        if stage.place is Place.WORKER and after is not Place.WORKER
        else stage
        for stage, after in zip(stages, following, strict=True)
    )
