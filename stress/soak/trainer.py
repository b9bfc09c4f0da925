"""The process under test. It trains, and reports what it gets as JSON lines. It judges nothing."""

import faulthandler
import itertools
import json
import logging
import logging.handlers
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from steadyloader import BatchFailedError, PoolFailedError
from stress.digest import digest
from stress.faults import MIB, Saboteur
from stress.model import Model
from stress.soak.plan import Plan
from stress.soak.subject import ENDING
from stress.soak.workload import TEST, TRAIN, Workload

LOG_LINES_A_SECOND = 200
PLANTED_AT = 50  # batches into the run


class Trainer:
    def __init__(self, plan: Plan, channel: int, out: Path, scratch: Path) -> None:
        self._plan, self._out, self._scratch = plan, out, scratch
        self._channel, self._speaking = open(channel, "w"), threading.Lock()  # noqa: SIM115
        self._log = logging.getLogger("trainer")
        self._stopping = False
        self._loaders: dict[str, Any] = {}

    def run(self) -> None:
        try:
            self._train()
        finally:
            (self._scratch / ENDING).touch()

    def _train(self) -> None:
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "_stopping", True))
        faulthandler.register(signal.SIGUSR1)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        handler = logging.handlers.RotatingFileHandler(self._scratch / "busy.log", "a", MIB, 1)
        logging.basicConfig(handlers=[handler], level=logging.INFO)
        plan, workload = self._plan, Workload(self._plan)
        torch.manual_seed(plan.seed)
        if plan.profile != "large":  # Threads only slow a small model down.
            torch.set_num_threads(1)
        # The test loader has no saboteur, so that workers without user code are tried too.
        saboteur = None if plan.faults == "none" else Saboteur(self._scratch)
        for name, meddler in (TRAIN, saboteur), (TEST, None):
            self._loaders[name] = workload.tested(name, meddler, str(self._out / "watchdog"))
        for batches in [iter(loader) for loader in self._loaders.values()]:
            next(batches)  # Starting the pools is no part of the run.
        del batches
        model = None if plan.profile == "sampling" else Model(workload.data, workload.target)
        threading.Thread(target=self._chatter, daemon=True).start()

        self._say(event="started")
        for name, asked, batch in _with_bug(plan, self._all_batches()):
            wait = time.monotonic() - asked
            facts: dict[str, Any] = {
                "positions": workload.positions(batch),
                "digest": digest(batch),
            }
            if model is not None and name == TRAIN:
                facts["loss"] = model.learn(batch)
            elif model is not None:
                facts["accuracy"] = model.accuracy(batch)
            self._say(event="batch", loader=name, asked=asked, wait=wait, **facts)
            self._log.info("%s batch after %.3f s", name, wait)
            if self._stopping:
                return

    def _all_batches(self) -> Iterator[tuple[str, float, Any]]:
        """Yield each batch with the time at which it was asked for."""
        asked = time.monotonic()
        for name, loader in itertools.cycle(self._loaders.items()):
            for batch in self._epoch(loader):
                yield name, asked, batch
                asked = time.monotonic()
            self._say(event="epoch", loader=name)

    def _epoch(self, loader: Any) -> Iterator[Any]:
        """When the loader gives up, do what its error advises."""
        batches = iter(loader)
        while True:
            try:
                yield next(batches)
            except StopIteration:
                return
            except BatchFailedError as error:
                self._say(event="batch_failed", error=str(error))
                yield loader.replay(error.record)
            except PoolFailedError as error:
                self._say(event="pool_failed", error=str(error))
                loader.load_state_dict(loader.state_dict())
                batches = iter(loader)

    def _chatter(self) -> None:
        """Keep the logging lock busy, and say where the pools are."""
        for count in itertools.count():
            self._log.info("line %d of a thread that is always logging", count)
            time.sleep(1 / LOG_LINES_A_SECOND)
            if self._plan.loader == "steady" and count % (LOG_LINES_A_SECOND // 10) == 0:
                for name, loader in self._loaders.items():
                    stats = loader.stats()
                    pids = stats.supervisor_pid, stats.template_pid, stats.worker_pids
                    self._say(event="pool", loader=name, pids=pids, log=str(stats.log_path))

    def _say(self, **message: Any) -> None:
        with self._speaking:
            print(json.dumps(message), file=self._channel, flush=True)


def _with_bug(plan: Plan, batches: Iterator[tuple[str, float, Any]]) -> Iterator[Any]:
    hoard: list[bytes] = []
    started = time.monotonic()
    for count, (name, asked, batch) in enumerate(batches):
        bug = plan.planted if count == PLANTED_AT else None
        if bug == "corrupt":
            batch.node_stores[0].x[-1, -1] += 1e-3
        elif bug == "stall":
            time.sleep(plan.stall_limit + 0.5)
        elif bug == "freeze":
            threading.Event().wait()
        elif bug == "crash":
            raise RuntimeError("a planted <crash>")
        while plan.planted == "leak" and len(hoard) < 20 * (time.monotonic() - started):
            hoard.append(b"x" * MIB)
        if bug != "drop":
            yield name, asked, batch


def main() -> None:
    plan, channel, out, scratch = sys.argv[1:]
    Trainer(Plan(**json.loads(plan)), int(channel), Path(out), Path(scratch)).run()
