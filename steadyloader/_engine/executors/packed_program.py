"""Pickles the code and data that workers load, with large buffers in memory that all can map."""

import itertools
import pickle
from collections.abc import Callable

import numpy as np

from steadyloader._memory.files import MappedFiles
from steadyloader._memory.parcel import ConstantExtent, Extent, pack
from steadyloader._memory.shared import Arena, File, extent_of, locate, same_bytes
from steadyloader._pool.messages import Program

program_ids = itertools.count()


class PackedProgram:
    """A pickled program. While this object lives, the memory that the pickle refers to is valid.

    A buffer that is already shared or on disk stays where it is. Any other is copied into `arena`.
    If the pickle equals that of `earlier`, its id is kept, so workers need not load it again.
    """

    def __init__(
        self,
        value: object,
        arena: Arena,
        mapped: MappedFiles | None,
        earlier: "PackedProgram | None" = None,
        pickler: Callable[..., pickle.Pickler] = pickle.Pickler,
    ) -> None:
        self._arena, self._mapped = arena, mapped or MappedFiles()
        self._copies: dict[Extent, np.ndarray] = {}
        self._held: list[object] = []
        self.files: set[File] = {arena}  # what a worker must have inherited
        reusable = earlier._copies if earlier else {}
        parcel = pack(value, lambda buffer: self._put(buffer, reusable), pickler)
        is_same = earlier is not None and earlier.program.parcel == parcel
        self.program: Program = (
            earlier.program if earlier and is_same else Program(next(program_ids), parcel)
        )

    def _put(self, buffer: memoryview, reusable: dict[Extent, np.ndarray]) -> Extent:
        if shared := locate(buffer):
            extent, mapping = shared
            assert mapping.owner is not None
            self._held.append(mapping)
            self.files.add(mapping.owner)
            return extent if mapping.owner.frees_early else ConstantExtent(*extent)
        for extent, copy in reusable.items():
            if extent not in self._copies and same_bytes(copy, buffer):
                break
        else:
            if on_disk := self._mapped.locate(buffer):  # Asked last, since it takes milliseconds.
                self.files.add(on_disk[1])
                return ConstantExtent(*on_disk[0]) if buffer.readonly else on_disk[0]
            copy = self._arena.allocate(buffer.nbytes)
            copy[:] = np.frombuffer(buffer, np.uint8)
            extent = extent_of(copy)
        self._copies[extent] = copy
        return extent
