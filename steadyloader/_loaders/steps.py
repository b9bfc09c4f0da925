"""The functions of a batch's stages, besides sampling. `plan.py` orders and places them."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import NodeSamplerInput

from steadyloader._compat.torch import pinned
from steadyloader._compat.torch_versions import current_device, set_device
from steadyloader._engine.stages import MIN_THREAD_BYTES
from steadyloader._features.assemble import Allocate, Outline
from steadyloader._features.live_graph import LiveGraph
from steadyloader._loaders.config import LoaderConfig, SeedTable, UserFunction
from steadyloader._loaders.plan import Situation
from steadyloader._memory import tensors
from steadyloader._pool.worker.context import BatchContext, StageFunction
from steadyloader._random.global_generators import keyed
from steadyloader._random.keys import derive
from steadyloader._samplers.kernel_step import ReadFiles, Sampled
from steadyloader._samplers.protocol import CallSampler
from steadyloader._samplers.seeds import MixedInput, SamplerInput


def functions_for(config: LoaderConfig, graph: LiveGraph) -> dict[str, StageFunction]:
    """Return the stages that a graph loader's batches need, by the keys of `plan.TABLE`."""
    if config.collate is not None:  # The loader's own `filter_fn` then calls the transform.
        if config.filter_fn is None:
            return {"collate_fn": config.collate}
        return {"sampling collate_fn": config.collate, "filter": Transform(config.filter_fn)}
    sampler, has_stores = config.sampler, graph.assembler.stores is not None
    functions: dict[str, StageFunction] = {
        "seeds": sampler.seeds,
        "user's sample" if sampler.is_user_code else "sample": sampler.sample,
        "gather": (gather := Gather(config, graph)),
        "read stores" if has_stores else "build": Build(gather),
    }
    if graph.file_columns:
        functions["read files"] = ReadFiles(graph.file_columns)
    if config.transform is not None:
        key = "transform after init" if config.has_worker_init_fn else "transform"
        functions[key] = Transform(config.transform)
    return functions


@dataclass(frozen=True)
class Select:
    """From a batch's positions to the sampler's input."""

    table: SeedTable

    def __call__(self, positions: np.ndarray) -> SamplerInput:
        table: Any = self.table
        index = torch.from_numpy(positions := positions.astype(np.int64))
        if type(table) is NodeSamplerInput and table.time is None and table.input_id is None:
            # The same result as `table[index]`, in a fraction of the time.
            nodes = torch.from_numpy(table.node.numpy()[positions])
            return NodeSamplerInput(index, nodes, None, table.input_type)
        return table[index]

    def seeds(self, inputs: SamplerInput | list[int]) -> list[object]:
        """Return the seeds that an error reports, from a sampler's input or from positions."""
        if isinstance(inputs, list):
            inputs = self(np.array(inputs))
        if isinstance(inputs, MixedInput):
            return [[part.input_type, seed] for part in inputs.parts for seed in self.seeds(part)]
        ids = inputs.node if hasattr(inputs, "node") else torch.stack([inputs.row, inputs.col], 1)
        return list(ids.tolist())


@dataclass(frozen=True)
class Gather:
    """Outlines a batch, and gathers its features if it is large.

    A small batch gains little from a thread, so `Build` gathers it. Without user code, that happens
    at `next()`, so the batch shows every edit of the graph, also one that `SilentEdits` would miss.
    """

    config: LoaderConfig
    graph: LiveGraph

    def __call__(self, sampled: Sampled, context: BatchContext) -> Outline:
        config = self.config
        sample, file_rows, metadata, extras = config.sampler.as_tensors(sampled, context.inputs)
        assert metadata is not None
        labels = [*extras, *config.labels(metadata)]
        outline = self.graph.assembler.outline(sample, file_rows, labels)
        silent_edits = self.graph.silent_edits
        if outline.size < MIN_THREAD_BYTES:
            return outline
        if silent_edits is None:
            self.read_rows(outline, context)
        elif silent_edits.allow_reading_ahead():
            silent_edits.look_from_a_thread()
            self.read_rows(outline, context)
            silent_edits.look_from_a_thread()
        return outline

    def read_rows(self, outline: Outline, context: BatchContext) -> None:
        assert context.allocator is not None
        empty: Allocate = functools.partial(tensors.empty, context.allocator)
        if self.config.pins and context.allocator.is_private:
            empty = functools.partial(tensors.empty_pinned, self.config.device)
        # With workers, the cores are busy with them and with other batches' gathers.
        is_alone = outline.size >= MIN_THREAD_BYTES and not self.config.has_workers
        threads = torch.get_num_threads() if is_alone else 1
        self.graph.assembler.gather(outline, empty, threads, context.meanwhile)


@dataclass(frozen=True)
class Build:
    gather: Gather

    def __call__(self, outline: Outline, context: BatchContext) -> Data | HeteroData:
        if outline.unread:
            self.gather.read_rows(outline, context)
        if (assembler := self.gather.graph.assembler).stores is None:
            return assembler.complete(outline)
        with keyed(derive(context.key, "stores")):
            return assembler.complete(outline)


@dataclass(frozen=True)
class Transform:
    function: UserFunction

    def __call__(self, batch: object, context: BatchContext) -> object:
        with keyed(derive(context.key, "transform")):
            return self.function(batch)


@dataclass(frozen=True)
class Pin:
    device: int | None  # the device to select on a background thread, which would default to 0

    @classmethod
    def of(cls, situation: Situation) -> "Pin":
        return cls(current_device() if situation.pins_on_a_thread else None)

    def __call__(self, batch: object, _context: BatchContext) -> object:
        if self.device is not None:
            set_device(self.device)
        return pinned(batch)


@dataclass(frozen=True)
class Collate:
    """Calls the loader's own `collate_fn`, as PyG's workers do."""

    loader: NodeLoader | LinkLoader

    def __call__(self, positions: list[int], context: BatchContext) -> object:
        with keyed(derive(context.key, "sample")):
            return self.loader.collate_fn(list(positions))


@dataclass(frozen=True)
class CollateSample:
    """Replaces a `collate_fn` that only samples, to give the sampler the batch's random key."""

    table: SeedTable
    sample: CallSampler

    def __call__(self, positions: list[int], context: BatchContext) -> object:
        return self.sample(self.table[positions], context)
