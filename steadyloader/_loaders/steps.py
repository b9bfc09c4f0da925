"""The functions of a batch's stages, besides sampling. `plan.py` orders and places them."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import NodeSamplerInput

from steadyloader._compat.pyg import Fields, build
from steadyloader._compat.torch import pinned
from steadyloader._compat.torch_versions import current_device, set_device
from steadyloader._features.assemble import Allocate
from steadyloader._features.live_graph import LiveGraph
from steadyloader._kernels.neighbors.sampler import Sample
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
        "gather": Gather(config, graph),
        "read stores" if has_stores else "build": Build(graph),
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
        index = torch.from_numpy(positions.astype(np.int64))
        if type(table) is NodeSamplerInput and table.time is None and table.input_id is None:
            # The same result as `table[index]`, in a third of the time.
            return NodeSamplerInput(
                index, table.node.index_select(0, index), None, table.input_type
            )
        return table[index]

    def seeds(self, inputs: SamplerInput | list[int]) -> list[object]:
        """Return the seeds that an error reports, from a sampler's input or from positions."""
        if isinstance(inputs, list):
            inputs = self(np.array(inputs))
        if isinstance(inputs, MixedInput):
            return [[part.input_type, seed] for part in inputs.parts for seed in self.seeds(part)]
        ids = inputs.node if hasattr(inputs, "node") else torch.stack([inputs.row, inputs.col], 1)
        return list(ids.tolist())


class Gathered(NamedTuple):
    fields: Fields
    sample: Sample | None  # None unless `Build` still has to read a store or a late column


@dataclass(frozen=True)
class Gather:
    config: LoaderConfig
    graph: LiveGraph

    def __call__(self, sampled: Sampled, context: BatchContext) -> Gathered:
        sample, file_rows, metadata, extras = self.config.sampler.as_tensors(
            sampled, context.inputs
        )
        assert metadata is not None and context.allocator is not None
        labels, assembler = [*extras, *self.config.labels(metadata)], self.graph.assembler
        empty: Allocate = functools.partial(tensors.empty, context.allocator)
        if self.config.pins and context.allocator.is_private:
            empty = functools.partial(tensors.empty_pinned, self.config.device)
        # With workers, the cores are busy with them and with other batches' gathers.
        threads = 1 if self.config.has_workers else torch.get_num_threads()
        if silent_edits := self.graph.silent_edits:
            silent_edits.look_from_a_thread()
        fields = assembler.gather(sample, file_rows, labels, empty, threads)
        if silent_edits:
            silent_edits.look_from_a_thread()
        return Gathered(fields, sample if assembler.has_late_columns or assembler.stores else None)


@dataclass(frozen=True)
class Build:
    graph: LiveGraph

    def __call__(self, gathered: Gathered, context: BatchContext) -> Data | HeteroData:
        if stores := self.graph.assembler.stores:
            assert gathered.sample is not None
            with keyed(derive(context.key, "stores")):
                return stores.read(gathered.sample, gathered.fields)
        if gathered.sample is None:
            return build(self.graph.assembler.skeleton, gathered.fields)
        return self.graph.assembler.complete(gathered.sample, gathered.fields)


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
