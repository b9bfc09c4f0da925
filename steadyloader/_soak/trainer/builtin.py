"""Our own trainer, for a soak without a script. It reports what it gets, and judges nothing."""

import faulthandler
import itertools
import json
import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch_geometric.data import HeteroData

from steadyloader._errors import BatchFailedError, PoolFailedError
from steadyloader._soak import channel
from steadyloader._soak.channel import TEST, TRAIN
from steadyloader._soak.digests import digests_of
from steadyloader._soak.faults import MIB
from steadyloader._soak.settings import SoakSettings
from steadyloader._soak.trainer.model import Model
from steadyloader._soak.trainer.workload import Loader, SoakWorkload

LOG_LINES_A_SECOND = 200
PLANTED_AT = 50  # the number of the batch at which a `planted` bug strikes


class BuiltinTrainer:
    def __init__(self, settings: SoakSettings) -> None:
        self._settings, self._scratch = settings, Path(os.environ[channel.VARIABLE])
        self._log = logging.getLogger("trainer")
        self._stopping = False
        self._loaders: dict[str, Loader] = {}

    def run(self) -> None:
        try:
            self._train()
        finally:
            (self._scratch / channel.ENDING).touch()

    def _train(self) -> None:
        signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "_stopping", True))
        faulthandler.register(channel.stack_signal())
        warnings.filterwarnings("ignore", "This DataLoader will create")
        logging.basicConfig(filename=os.devnull, level=logging.INFO)
        settings, workload = self._settings, SoakWorkload(self._settings)
        torch.manual_seed(settings.seed)
        if settings.profile != "large":  # Threads only slow a small model down.
            torch.set_num_threads(1)
        self._loaders = {name: workload.tested(name, self._scratch) for name in (TRAIN, TEST)}
        for batches in [iter(loader) for loader in self._loaders.values()]:
            next(batches)  # Starting the pools is no part of the run.
        del batches
        model = None if settings.profile == "sampling" else Model(workload.data, workload.target)
        threading.Thread(target=self._chatter, daemon=True).start()

        self._say(event="started")
        for name, asked, batch in _with_bug(settings, self._all_batches()):
            wait = time.monotonic() - asked
            facts: dict[str, object] = {
                "positions": workload.positions(batch),
                "digests": digests_of(batch),
            }
            if model is not None and name == TRAIN:
                facts["loss"] = model.learn(batch)
            elif model is not None:
                facts["accuracy"] = model.accuracy(batch)
            self._say(event="batch", loader=name, asked=asked, wait=wait, **facts)
            self._log.info("%s batch after %.3f s", name, wait)
            if self._stopping:
                return

    def _all_batches(self) -> Iterator[tuple[str, float, HeteroData]]:
        """Yield each batch with the time at which it was asked for."""
        asked = time.monotonic()
        while True:
            for name, loader in self._loaders.items():
                for batch in self._epoch(loader):
                    yield name, asked, batch
                    asked = time.monotonic()
                self._say(event="epoch", loader=name)

    def _epoch(self, loader: Loader) -> Iterator[HeteroData]:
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
        """Log all the time, so that a worker may be forked while the logging lock is held."""
        for count in itertools.count():
            self._log.info("line %d of a thread that is always logging", count)
            time.sleep(1 / LOG_LINES_A_SECOND)

    def _say(self, **message: object) -> None:
        channel.say(self._scratch, pid=os.getpid(), **message)


def _with_bug(
    settings: SoakSettings, batches: Iterator[tuple[str, float, HeteroData]]
) -> Iterator[tuple[str, float, HeteroData]]:
    """Pass the batches on, with the bug that `settings.planted` names, if any."""
    hoard: list[bytes] = []
    started = time.monotonic()
    for count, (name, asked, batch) in enumerate(batches):
        bug = settings.planted if count == PLANTED_AT else None
        if bug == "corrupt":
            batch.node_stores[0].x.view(torch.int32)[-1, -1] ^= 1
        elif bug == "stall":
            time.sleep(settings.stall_limit + 0.5)
        elif bug == "freeze":
            threading.Event().wait()
        elif bug == "crash":
            raise RuntimeError("a planted <crash>")
        while settings.planted == "leak" and len(hoard) < 20 * (time.monotonic() - started):
            hoard.append(b"x" * MIB)
        if bug != "drop":
            yield name, asked, batch


def main() -> None:
    BuiltinTrainer(SoakSettings(**json.loads(sys.argv[1]))).run()
