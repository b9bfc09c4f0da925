"""The large buffers of something that workers load, in a form that they can all map."""

from typing import Any

import numpy as np

from steadyloader._memory.files import MappedFiles
from steadyloader._memory.parcel import ConstantExtent, Extent
from steadyloader._memory.shared import Arena, File, locate, same_bytes


class Snapshots:
    """Refers to a buffer that is already shared or on disk, and copies any other into `arena`.

    A copy among the `earlier` snapshots is used again if its bytes are still right. The extents
    are valid for as long as this object lives.
    """

    def __init__(self, arena: Arena, mapped: MappedFiles, earlier: "Snapshots | None") -> None:
        self._arena, self._mapped = arena, mapped
        self._earlier = earlier._copies if earlier else {}
        self._copies: dict[Extent, np.ndarray] = {}
        self._held: list[Any] = []
        self.files: set[File] = {arena}  # What a worker must have inherited.

    def put(self, buffer: memoryview) -> Extent:
        if shared := locate(buffer):
            extent, mapping = shared
            assert mapping.owner is not None
            self._held.append(mapping)
            self.files.add(mapping.owner)
            return extent if mapping.owner.frees_early else ConstantExtent(*extent)
        for extent, copy in self._earlier.items():
            if extent not in self._copies and same_bytes(copy, buffer):
                break
        else:
            if on_disk := self._mapped.locate(buffer):  # Asked last, since it takes milliseconds.
                self.files.add(on_disk[1])
                return ConstantExtent(*on_disk[0]) if buffer.readonly else on_disk[0]
            copy = self._arena.allocate(buffer.nbytes)
            copy[:] = np.frombuffer(buffer, np.uint8)
            extent = copy.base.extent  # type: ignore[union-attr]
        self._copies[extent] = copy
        return extent

    def share(self, address: int, size: int) -> Extent | None:
        """Return where this memory is, if the script shares it with other processes."""
        if (found := self._mapped.locate_shared(address, size)) is None:
            return None
        self.files.add(found[1])
        return found[0]

    def inherit(self, file: File) -> int:
        """Return the number under which workers will have this open file."""
        self.files.add(file)
        return file.fd

    def seal(self) -> None:
        """Let go of the earlier copies that were not used."""
        self._earlier = {}
