"""Checks each batch of our trainer: its seeds by counting, and its bits by computing it again."""

from collections.abc import Iterator

import numpy as np
import torch

from steadyloader._cli.words import listing
from steadyloader._soak.channel import TEST, TRAIN
from steadyloader._soak.digests import Digests, differences, digests_of
from steadyloader._soak.observer.tally import CheckFailedError
from steadyloader._soak.settings import SoakSettings
from steadyloader._soak.trainer.workload import SoakWorkload


class BatchCheck:
    """Compares one loader's batches with those of a reference loader without workers.

    NeighborLoader's random draws cannot be repeated, so for it `recompute` is off.
    """

    def __init__(self, workload: SoakWorkload, name: str, recompute: bool) -> None:
        self._workload, self._name, self._recompute = workload, name, recompute
        self._reference = workload.reference(name)
        # The trainer takes one batch to start its pool. Do the same, to keep the random keys equal.
        next(iter(self._reference))
        self._seen = np.zeros(len(self._reference.dataset), bool)
        self._expected: Iterator[object] = iter(self._reference)
        self._number = 0
        self.epochs = 0

    def batch(self, positions: list[int], received: Digests) -> None:
        where = f"batch {self._number} of {self._name} epoch {self.epochs + 1}"
        if len(set(positions)) < len(positions) or self._seen[positions].any():
            raise CheckFailedError("seeds", f"{where} has a seed that this epoch has had before")
        self._seen[positions] = True
        self._number += 1
        if not self._recompute and self._name == TRAIN:
            return
        expected = next(self._expected, None)
        if expected is None or self._workload.positions(expected) != positions:
            raise CheckFailedError(
                "seeds", f"{where} has the wrong seeds: one was lost or is out of order"
            )
        if self._recompute and (changed := differences(received, digests_of(expected))):
            raise CheckFailedError(
                "digests",
                f"{where} differs from the same batch computed in-process, in {listing(changed)}",
            )

    def end_of_epoch(self) -> None:
        self.epochs += 1
        if lost := int((~self._seen).sum()):
            raise CheckFailedError(
                "seeds", f"{self._name} epoch {self.epochs} ended without {lost} seeds"
            )
        self._seen[:] = False
        self._expected, self._number = iter(self._reference), 0


def checks_for(settings: SoakSettings) -> dict[str, BatchCheck]:
    torch.set_num_threads(1)  # As in the workers, whose transforms the observer repeats.
    workload, recompute = SoakWorkload(settings, lazily=True), settings.loader == "steady"
    return {name: BatchCheck(workload, name, recompute) for name in (TRAIN, TEST)}
