"""The steps of a batch that run the user's code, in a worker or in the trainer.

Each seeds the global generators from the batch's key, so where it runs makes no difference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data._utils import worker as torch_worker
from torch_geometric.sampler import EdgeSamplerInput

from steadyloader._compat.pyg import Fields, build
from steadyloader._graph.schema import Schema
from steadyloader._samplers.kernel_step import Sampled
from steadyloader._samplers.neighbors import is_native
from steadyloader._samplers.outputs import from_output
from steadyloader._sampling.streams import derive
from steadyloader._worker.randomness import seed_all


@dataclass(frozen=True)
class SamplerDraw:
    """The first step, for a user's own sampler or `transform_sampler_output`."""

    sampler: Any
    schema: Schema
    neg_sampling: Any
    transform: Callable[[Any], Any] | None

    def __call__(self, key: int, inputs: Any) -> Sampled:
        seed_all(derive(key, "sample"))
        out = _sample(self.sampler, self.neg_sampling, key, inputs)
        if self.transform is not None:
            out = self.transform(out)
        return from_output(out, self.schema, self.sampler.edge_permutation)


def _sample(sampler: Any, neg_sampling: Any, key: int, inputs: Any) -> Any:
    keyed = {"key": key} if is_native(sampler) else {}
    if isinstance(inputs, EdgeSamplerInput):
        return sampler.sample_from_edges(inputs, neg_sampling=neg_sampling, **keyed)
    return sampler.sample_from_nodes(inputs, **keyed)


@dataclass(frozen=True)
class SamplingPart:
    """All that workers need of a loader whose `collate_fn` only samples."""

    sampler: Any
    neg_sampling: Any
    input_data: Any


@dataclass(frozen=True)
class WholeBatch:
    """The only step, when a subclass's methods or a feature store are to run in the workers."""

    loader: Any

    def __call__(self, key: int, index: Any) -> Any:
        seed_all(derive(key, "sample"))
        if isinstance(part := self.loader, SamplingPart):
            return _sample(part.sampler, part.neg_sampling, key, part.input_data[index.tolist()])
        return self.loader.collate_fn(index.tolist())


@dataclass(frozen=True)
class Transform:
    """The last step."""

    function: Callable[[Any], Any]
    skeleton: Any

    def __call__(self, key: int, fields: Fields) -> Any:
        return self.apply(key, build(self.skeleton, fields))

    def apply(self, key: int, batch: Any) -> Any:
        seed_all(derive(key, "transform"))
        return self.function(batch)


@dataclass(frozen=True)
class UserCode:
    """Travels as one pickle, so that a global which `worker_init_fn` sets is seen by the steps."""

    steps: dict[str, Callable[[int, Any], Any]]
    worker_init_fn: Callable[[int], None] | None
    num_workers: int
    seed: int
    dataset: range
    threads: int
    default_dtype: torch.dtype

    def start(self, worker_id: int) -> None:
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.default_dtype)
        seed = self.seed + worker_id
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker_id,
            num_workers=self.num_workers,
            seed=seed,
            dataset=self.dataset,  # type: ignore[arg-type]
        )
        seed_all(derive(seed))
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker_id)
