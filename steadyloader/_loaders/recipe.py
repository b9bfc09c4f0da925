"""How one epoch's batches are computed: draw, gather, finish.

A recipe is made at each `iter()`, from the loader as it then is. The pool runs the same steps as
`compute()` does, only in other places, which is why the batches are the same.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from steadyloader._compat.pyg import Fields
from steadyloader._features.assemble import Assembler, Labels
from steadyloader._loaders.usercode import SamplerDraw, Transform, WholeBatch
from steadyloader._memory import tensors
from steadyloader._memory.buffers import BatchAllocator
from steadyloader._memory.files import MappedFiles
from steadyloader._samplers.kernel_step import KernelStep, Sampled
from steadyloader._samplers.neighbors import is_native, metadata_of, narrowed
from steadyloader._samplers.outputs import convert_arrays
from steadyloader._samplers.seeds import MixedInput
from steadyloader._sampling.sampler import Sample
from steadyloader._sampling.streams import derive
from steadyloader._worker.randomness import undisturbed

if TYPE_CHECKING:
    from steadyloader._loaders.base import SteadyBase

RECORD_VERSION = 1


class Task(NamedTuple):
    """All that tells one batch from another."""

    epoch: int
    epoch_key: int
    rank: int
    number: int
    positions: np.ndarray  # in the loader's seeds

    @property
    def key(self) -> int:
        return derive(self.epoch_key, self.rank, self.number)

    def record(self) -> dict[str, Any]:
        return {
            "version": RECORD_VERSION,
            "epoch": self.epoch,
            "key": f"{self.epoch_key:016x}",  # As a number, many JSON readers would round it.
            "rank": self.rank,
            "batch": self.number,
            "positions": self.positions.tolist(),
        }

    @classmethod
    def from_record(cls, record: Any) -> "Task":
        try:
            record = record.get("record", record)  # A log's incident holds one.
            if (version := record["version"]) == RECORD_VERSION:
                key, positions = int(record["key"], 16), np.asarray(record["positions"])
                return cls(record["epoch"], key, record["rank"], record["batch"], positions)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(
                f"record must be an error's `record`, or a log's, got {record!r:.200}"
            ) from None
        raise ValueError(f"record has version {version!r}; this release reads {RECORD_VERSION}")


class Gathered(NamedTuple):
    sample: Sample
    fields: Fields


class Recipe:
    """With `files`, attributes on disk are read as part of the draw."""

    def __init__(self, loader: "SteadyBase", files: MappedFiles | None = None) -> None:
        self._inputs, self._neg_sampling = loader.input_data, loader._neg_sampling
        self._labels: Callable[[tuple[Any, ...]], Labels] = loader._labeller()
        self._sampler = sampler = loader._graph_sampler
        self.gathers_late = not loader.filter_per_worker
        self.draw: KernelStep | SamplerDraw | WholeBatch
        self.transform: Transform | None = None
        self._filter: Callable[[Any], Any] | None = None
        if loader._runs_whole():
            self.draw = WholeBatch(loader._stand_in())
            self._filter = loader.filter_fn if self.gathers_late else None
            return
        native = is_native(sampler) and loader.transform_sampler_output is None
        files = files if native and not self.gathers_late else None
        self.assembler = Assembler(loader.data, loader._schema, loader.custom_cls, files)
        if native:
            draw = sampler.kernel_draw(self._inputs, self._neg_sampling)
            self.draw = dataclasses.replace(draw, file_columns=tuple(self.assembler.file_columns))
        else:
            hook = loader.transform_sampler_output
            self.draw = SamplerDraw(sampler, loader._schema, self._neg_sampling, hook)
        if loader.transform is not None:
            self.transform = Transform(loader.transform, self.assembler.skeleton)

    @property
    def transform_can_travel(self) -> bool:
        if self.transform is None or self.gathers_late:
            return False
        return not self.assembler.needs_calling_thread

    def inputs(self, task: Task) -> Any:
        return self._inputs[torch.from_numpy(task.positions.astype(np.int64))]

    def seeds(self, task: Task) -> list[Any]:
        inputs = self.inputs(task)
        if isinstance(inputs, MixedInput):
            return [[part.input_type, node] for part in inputs.parts for node in part.node.tolist()]
        ids = inputs.node if hasattr(inputs, "node") else torch.stack([inputs.row, inputs.col], 1)
        return ids.tolist()

    def argument(self, task: Task, inputs: Any) -> Any:
        """What `draw` takes besides the key."""
        if isinstance(self.draw, KernelStep):
            return self._sampler.kernel_seeds(inputs)
        return inputs if isinstance(self.draw, SamplerDraw) else task.positions

    def gather(self, inputs: Any, drawn: Sampled, allocator: BatchAllocator) -> Gathered:
        """Any thread may call this. The batch takes over the arrays of `drawn`."""
        sample, metadata = drawn.sample, drawn.metadata
        if metadata is None:
            sample = convert_arrays(sample, torch.from_numpy)
            sample = narrowed(sample, self._sampler.topology.index_dtype)
            metadata = metadata_of(inputs, sample, self._neg_sampling)
        labels = [*drawn.extras, *self._labels(metadata)]
        return Gathered(sample, self.assembler.gather(sample, drawn.file_rows, labels, allocator))

    def finish(self, task: Task, gathered: Gathered) -> Any:
        batch = self.assembler.complete(*gathered)
        if self.transform is None:
            return batch
        with undisturbed():
            return self.transform.apply(task.key, batch)

    def finish_whole(self, task: Task, collated: Any) -> Any:
        if self._filter is None:
            return collated
        with undisturbed():
            return Transform(self._filter, None).apply(task.key, collated)

    @contextlib.contextmanager
    def trial(self, task: Task) -> Iterator[Sample]:
        """Only sample the batch."""
        draw = self.draw
        argument = self.argument(task, self.inputs(task))
        if isinstance(draw, KernelStep):
            with KernelStep(draw.sampler)(task.key, argument) as borrowed:
                yield borrowed.sample
        else:
            with undisturbed():
                yield draw(task.key, argument).sample

    def compute(self, task: Task, allocator: BatchAllocator) -> Any:
        """Make the batch here and now."""
        inputs = self.inputs(task)
        argument = self.argument(task, inputs)
        if isinstance(self.draw, KernelStep):
            with self.draw(task.key, argument) as borrowed:
                sample = convert_arrays(borrowed.sample, lambda a: tensors.copy_of(allocator, a))
                drawn = borrowed._replace(sample=sample)
        else:
            with undisturbed():
                drawn = self.draw(task.key, argument)
            if isinstance(self.draw, WholeBatch):
                return self.finish_whole(task, drawn)
        return self.finish(task, self.gather(inputs, drawn, allocator))
