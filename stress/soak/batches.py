"""Checks each batch: its seeds by counting, and its digest by computing it again."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stress.digest import digest
from stress.soak.tally import Failure
from stress.soak.workload import TRAIN, Workload


class BatchCheck:
    """For one loader. NeighborLoader's draws cannot be repeated, so for it `recompute` is off."""

    def __init__(self, workload: Workload, name: str, recompute: bool) -> None:
        self._workload, self._name, self._recompute = workload, name, recompute
        self._reference = workload.reference(name)
        next(iter(self._reference))  # As the trainer does, to start its pool.
        self._seen = np.zeros(len(self._reference.dataset), bool)
        self._expected: Iterator[Any] = iter(self._reference)
        self._number = 0
        self.epochs = 0

    def batch(self, positions: list[int], received: str) -> None:
        where = f"batch {self._number} of {self._name} epoch {self.epochs + 1}"
        if len(set(positions)) < len(positions) or self._seen[positions].any():
            raise Failure("seeds", f"{where} has a seed that this epoch has had before")
        self._seen[positions] = True
        self._number += 1
        if not self._recompute and self._name == TRAIN:
            return
        expected = next(self._expected, None)
        if expected is None or self._workload.positions(expected) != positions:
            raise Failure("seeds", f"{where} has the wrong seeds: one was lost or is out of order")
        if self._recompute and digest(expected) != received:
            raise Failure("digests", f"{where} differs from the same batch computed in-process")

    def end_of_epoch(self) -> None:
        self.epochs += 1
        if lost := int((~self._seen).sum()):
            raise Failure("seeds", f"{self._name} epoch {self.epochs} ended without {lost} seeds")
        self._seen[:] = False
        self._expected, self._number = iter(self._reference), 0
