"""The arguments that all loaders take: at construction, and when one is assigned later."""

import numbers
from collections.abc import Mapping
from typing import Any

from torch.utils.data import get_worker_info
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import BaseSampler

from steadyloader import _hook
from steadyloader._errors import warn
from steadyloader._graph.schema import Schema
from steadyloader._overrides import workers_for_a_loader_without
from steadyloader._samplers.hgt import HGTSampler
from steadyloader._samplers.kernel_sampler import KernelSampler, is_native
from steadyloader._samplers.ppr import PPRSampler
from steadyloader._samplers.steady import SteadySampler
from steadyloader._settings import as_watchdog, check_count, check_seconds

# The sampler rereads these options at each `iter()`, so assigning them to a loader takes effect.
_LIVE_OPTIONS = (
    "num_neighbors",
    "replace",
    "subgraph_type",
    "disjoint",
    "temporal_strategy",
    "time_window",
    "strict_time",
    "time_from",
)
_SAMPLING_OPTIONS = (*_LIVE_OPTIONS, "time_attr", "weight_attr", "is_sorted", "sample_direction")
# PyG ignores its own options if it is given a sampler. Ours are refused unless at these defaults.
_OUR_DEFAULTS = {
    "time_window": None,
    "strict_time": False,
    "time_from": "seed",
    "sample_direction": "forward",
}
_READ_AT_CONSTRUCTION = {
    *_SAMPLING_OPTIONS,
    *("directed", "neighbor_sampler", "shard", "input_nodes", "input_time", "input_id"),
    *("edge_label_index", "edge_label", "edge_label_time", "neg_sampling_ratio"),
    *("exclude_target_edges", "true_negatives", "negative_nodes", "num_samples"),
}


def check_arguments(arguments: dict[str, Any], kwargs: dict[str, Any]) -> None:
    """Validate and normalise in place. As in PyG, any false value means no workers or no hook."""
    if kwargs.get("num_workers") in (False, 0.0):
        kwargs["num_workers"] = 0
    for given in arguments, kwargs:
        for key in given.keys() & {"transform", "transform_sampler_output", "worker_init_fn"}:
            if not callable(hook := given[key]):
                if hook:
                    raise TypeError(f"{key} must be callable, got {hook!r:.80}")
                given[key] = None
    check_seed_and_name(arguments["seed"], arguments["name"])
    arguments["watchdog"] = as_watchdog(arguments["watchdog"])
    check_count("num_workers", kwargs.get("num_workers", 0), least=0)
    if workers := number_of_workers(kwargs.get("num_workers", 0)):
        kwargs["num_workers"] = workers
    if kwargs.get("prefetch_factor") is not None:
        check_count("prefetch_factor", kwargs["prefetch_factor"], least=1)
    if kwargs.get("timeout", 0) != 0:
        check_seconds("timeout", kwargs["timeout"])


def check_seed_and_name(seed: object, name: object) -> None:
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or None, got {seed!r}")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string or None, got {name!r:.80}")


def number_of_workers(given: int) -> int:
    """Return a new loader's `num_workers`: `steadyloader run --workers N` replaces a 0 with N."""
    workers = given or workers_for_a_loader_without() * (get_worker_info() is None)
    if hook := _hook.current():
        hook.loader_built(workers)
    return workers


def make_sampler(data: object, schema: Schema, arguments: Mapping[str, object]) -> BaseSampler:
    if (sampler := arguments["neighbor_sampler"]) is not None:
        for name, default in _OUR_DEFAULTS.items():
            if arguments[name] != default:
                raise ValueError(
                    f"{name} cannot be used with neighbor_sampler, which has options of its own"
                )
        return checked_sampler(sampler, "neighbor_sampler", schema, arguments)
    options = {name: arguments[name] for name in (*_SAMPLING_OPTIONS, "directed")}
    return SteadySampler._for_loader(data, schema, **options)


def checked_sampler(
    sampler: BaseSampler, name: str, schema: Schema, arguments: Mapping[str, object]
) -> BaseSampler:
    if type(sampler).__module__.startswith("torch_geometric.distributed."):
        raise NotImplementedError(
            f"{type(sampler).__name__} samples over RPC, which steadyloader's workers cannot do. "
            "Run code that uses torch_geometric.distributed without steadyloader."
        )
    if not hasattr(sampler, "edge_permutation"):
        raise TypeError(f"{name} must be a PyG sampler, got {sampler!r:.80}")
    if is_native(sampler) and sampler.schema != schema:
        raise ValueError(f"{name} is for {sampler.schema}, but data has {schema}")
    if isinstance(sampler, KernelSampler):
        sampler.check_loader(arguments)
    return sampler


def filters_early(data: object, given: bool | None) -> bool:
    """Infer `filter_per_worker` like PyG, but without `logging.debug`, which configures logging."""
    on_gpu = isinstance(data, Data | HeteroData) and data.is_cuda
    return not on_gpu if given is None else given


def follow_assignment(
    sampler: BaseSampler, arguments: Mapping[str, object], name: str, value: object
) -> None:
    """Have `loader.name = value` take effect at the next `iter()`, or warn that it will not."""
    if name in _SAMPLING_OPTIONS and "neighbor_sampler" not in arguments:
        return  # A `NodeLoader` has no such options, so this attribute is a subclass's own.
    is_ours = type(sampler) is SteadySampler and arguments.get("neighbor_sampler") is None
    if name == "num_neighbors" and not isinstance(sampler, PPRSampler | HGTSampler):
        sampler.num_neighbors = value
    elif name in _LIVE_OPTIONS and is_ours:
        before = getattr(sampler, name)
        setattr(sampler, name, value)
        try:
            sampler.options()
        except (TypeError, ValueError):
            setattr(sampler, name, before)
            raise
    elif name in _READ_AT_CONSTRUCTION and name in arguments and value is not arguments[name]:
        warn(f"Assigning loader.{name} changes no batch. Build a new loader with {name}= instead.")
