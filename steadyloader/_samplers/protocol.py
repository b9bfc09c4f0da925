"""What a loader needs of a sampler for one epoch, and its two implementations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch_geometric.sampler import (
    BaseSampler,
    NegativeSampling,
)

from steadyloader._graph.schema import Schema
from steadyloader._kernels.estimate import BatchSize
from steadyloader._kernels.links import LinkSampler
from steadyloader._pool.worker.context import BatchContext, StageFunction
from steadyloader._pool.worker.preload import Preload
from steadyloader._random.global_generators import keyed
from steadyloader._random.keys import derive
from steadyloader._samplers.kernel_sampler import (
    KernelSampler,
    is_native,
    metadata_of,
    with_index_dtype,
)
from steadyloader._samplers.kernel_step import KernelSeeds, Sampled, convert_arrays
from steadyloader._samplers.outputs import Output, from_output
from steadyloader._samplers.seeds import SamplerInput, link_parts


class EpochSampler(Protocol):
    """A batch passes through `seeds`, `sample` and `as_tensors`. Only `sample` is pickled."""

    is_user_code: bool
    preloads: frozenset[Preload]

    def seeds(self, inputs: SamplerInput, context: BatchContext) -> object: ...

    @property
    def sample(self) -> StageFunction:
        """The stage that takes what `seeds` returns, and gives a `Sampled`."""

    @property
    def as_tensors(self) -> Callable[[Sampled, SamplerInput], Sampled]:
        """The function that turns a `Sampled`'s arrays into tensors, and adds PyG's metadata."""

    def max_nodes_per_seed(self) -> float:
        """An upper bound on the nodes that one seed adds to a batch, or infinity if unknown."""

    def estimate(self, inputs: SamplerInput) -> BatchSize | None:
        """Estimate the size of the batch for `inputs`, or return None if only sampling can tell."""


def epoch_sampler(
    sampler: BaseSampler,
    schema: Schema,
    all_inputs: object,
    neg_sampling: NegativeSampling | None,
    hook: Callable[[Output], Output] | None,
) -> EpochSampler:
    if is_native(sampler) and hook is None:
        return CompiledSampler(sampler, all_inputs, neg_sampling)
    return UserSampler(sampler, schema, neg_sampling, hook)


def preloads_for(sampler: BaseSampler, neg_sampling: NegativeSampling | None) -> frozenset[Preload]:
    if not isinstance(sampler, KernelSampler):
        return frozenset()
    variants = sorted(sampler.variants | (set() if neg_sampling is None else {"negatives"}))
    index_type = sampler.topology.graph.tables.edges.dtype.name
    arguments = index_type, tuple(variants)
    return frozenset([Preload("steadyloader._samplers.kernel_step", "load", arguments)])


@dataclass(frozen=True)
class AsTensors:
    index_dtype: torch.dtype
    neg_sampling: NegativeSampling | None  # without its weights

    def __call__(self, sampled: Sampled, inputs: SamplerInput) -> Sampled:
        sample = with_index_dtype(
            convert_arrays(sampled.sample, torch.from_numpy), self.index_dtype
        )
        return Sampled(sample, sampled.file_rows, metadata_of(inputs, sample, self.neg_sampling))


class CompiledSampler:
    """One of our samplers, run in the kernels with the options that it had when the epoch began."""

    is_user_code = False

    def __init__(
        self, sampler: KernelSampler, all_inputs: object, neg_sampling: NegativeSampling | None
    ) -> None:
        self._sampler, self._neg_sampling = sampler, neg_sampling
        self.sample = sampler.kernel_step(all_inputs, neg_sampling)
        self.preloads = preloads_for(sampler, neg_sampling)
        bare = neg_sampling and NegativeSampling(neg_sampling.mode, neg_sampling.amount)
        self.as_tensors = AsTensors(sampler.topology.index_dtype, bare)

    def seeds(self, inputs: SamplerInput, context: BatchContext) -> KernelSeeds:
        return self._sampler.kernel_seeds(inputs)

    def max_nodes_per_seed(self) -> float:
        fanouts = self._sampler.options().get("num_neighbors")
        if fanouts is None or np.min(fanouts, initial=0) < 0:
            return np.inf
        negatives = 0 if self._neg_sampling is None else self._neg_sampling.amount
        directions = len(self._sampler.topology.graph.directions)
        roots = 2 + 2 * negatives if isinstance(self.sample.sampler, LinkSampler) else 1
        return float(roots * np.prod(1.0 + directions * np.sum(fanouts, axis=0)))

    def estimate(self, inputs: SamplerInput) -> BatchSize | None:
        return self._sampler.estimate(inputs, self._neg_sampling)


class UserSampler:
    """Any sampler with PyG's interface, and `transform_sampler_output` after it."""

    is_user_code = True

    def __init__(
        self,
        sampler: BaseSampler,
        schema: Schema,
        neg_sampling: NegativeSampling | None,
        hook: Callable[[Output], Output] | None,
    ) -> None:
        self.sample = CallSampler(sampler, neg_sampling, hook, schema)
        self.preloads = preloads_for(sampler, neg_sampling)

    def seeds(self, inputs: SamplerInput, context: BatchContext) -> SamplerInput:
        return inputs

    def as_tensors(self, sampled: Sampled, inputs: SamplerInput) -> Sampled:
        return sampled

    def max_nodes_per_seed(self) -> float:
        return np.inf

    def estimate(self, inputs: SamplerInput) -> BatchSize | None:
        sampler, negatives = self.sample.sampler, self.sample.neg_sampling
        return sampler.estimate(inputs, negatives) if isinstance(sampler, KernelSampler) else None


@dataclass(frozen=True)
class CallSampler:
    """Calls a PyG sampler and `hook`. Gives a `Sampled`, or PyG's output if `schema` is None."""

    sampler: BaseSampler
    neg_sampling: NegativeSampling | None
    hook: Callable[[Output], Output] | None = None
    schema: Schema | None = None

    def __call__(self, inputs: SamplerInput, context: BatchContext) -> Sampled | Output:
        options = {"key": context.key} if is_native(self.sampler) else {}
        with keyed(derive(context.key, "sample")):
            if link_parts(inputs):
                out = self.sampler.sample_from_edges(
                    inputs, neg_sampling=self.neg_sampling, **options
                )
            else:
                out = self.sampler.sample_from_nodes(inputs, **options)
            if self.hook is not None:
                out = self.hook(out)
        if self.schema is None:
            return out
        return from_output(out, self.schema, self.sampler.edge_permutation)
