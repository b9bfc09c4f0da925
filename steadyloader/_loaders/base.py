"""What SteadyLoader and SteadyLinkLoader have in common."""

import contextlib
import copy
import numbers
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch_geometric.data import Data, HeteroData

from steadyloader._engine import state
from steadyloader._engine.counters import Stats
from steadyloader._engine.iterator import EpochIterator
from steadyloader._engine.order import EpochListener
from steadyloader._engine.ranks import rank_and_world
from steadyloader._engine.runtime import Runtime
from steadyloader._engine.state import Progress
from steadyloader._features.assemble import Assembler, Labels
from steadyloader._graph.schema import Schema
from steadyloader._loaders.identity import describe_setup
from steadyloader._loaders.memory_plan import MemoryPlan, plan_memory
from steadyloader._loaders.recipe import Recipe, Task
from steadyloader._loaders.usercode import SamplingPart
from steadyloader._memory.buffers import BatchAllocator
from steadyloader._samplers.neighbors import KernelSampler, is_native
from steadyloader._samplers.outputs import from_output
from steadyloader._samplers.ppr import PPRSampler
from steadyloader._sampling.checks import check_ids
from steadyloader._sampling.streams import derive
from steadyloader._settings import Watchdog, check_count, check_seconds
from steadyloader._worker.randomness import draw_key

if TYPE_CHECKING:
    from torch_geometric.loader import NodeLoader as _PyGLoader
else:
    _PyGLoader = object

Self = TypeVar("Self", bound="SteadyBase")

_SAMPLING_OPTIONS = (
    "num_neighbors",
    "replace",
    "subgraph_type",
    "disjoint",
    "temporal_strategy",
    "time_attr",
    "weight_attr",
    "is_sorted",
    "time_window",
)


class SteadyBase(_PyGLoader):
    """Comes before PyG's loader in the bases, and replaces how it samples and iterates."""

    worker_init_fn: Callable[[int], None] | None
    _is_link: bool
    _schema: Schema
    _worker_cores: tuple[tuple[int, ...], ...] | None = None
    _worker_threads = 1

    @property
    def _graph_sampler(self) -> Any:
        return self.link_sampler if self._is_link else self.node_sampler

    @property
    def _neg_sampling(self) -> Any:
        return self.neg_sampling if self._is_link else None

    def _labeller(self) -> Callable[[tuple[Any, ...]], Labels]:
        """Return a function from a sampler's metadata to the attributes that it stands for."""
        raise NotImplementedError

    # Construction

    @staticmethod
    def _check_arguments(arguments: dict[str, Any], kwargs: dict[str, Any]) -> None:
        if (seed := arguments["seed"]) is not None and not isinstance(seed, numbers.Integral):
            raise TypeError(f"seed must be an integer or None, got {seed!r}")
        if not isinstance(watchdog := arguments["watchdog"], Watchdog | None):
            raise TypeError(f"watchdog must be a Watchdog or None, got {watchdog!r}")
        check_count("num_workers", kwargs.get("num_workers", 0), least=0)
        if kwargs.get("prefetch_factor") is not None:
            check_count("prefetch_factor", kwargs["prefetch_factor"], least=1)
        if kwargs.get("timeout", 0) != 0:
            check_seconds("timeout", kwargs["timeout"])
        given = {**arguments, **kwargs}
        for name in ("transform", "transform_sampler_output", "worker_init_fn"):
            if given.get(name) is not None and not callable(given[name]):
                raise TypeError(f"{name} must be callable, got {given[name]!r:.80}")

    @staticmethod
    def _make_sampler(data: Any, schema: Schema, arguments: dict[str, Any]) -> Any:
        if (sampler := arguments["neighbor_sampler"]) is not None:
            if not hasattr(sampler, "edge_permutation"):
                raise TypeError(f"neighbor_sampler must be a PyG sampler, got {sampler!r:.80}")
            if arguments["time_window"] is not None:
                raise ValueError("time_window cannot be used with neighbor_sampler")
            if is_native(sampler) and sampler.schema != schema:
                raise ValueError(f"neighbor_sampler is for {sampler.schema}, but data has {schema}")
            if isinstance(sampler, PPRSampler):
                sampler.check_graph(data)
            return sampler
        options = {name: arguments[name] for name in _SAMPLING_OPTIONS}
        if not arguments["directed"]:
            warnings.warn("directed=False is deprecated; use subgraph_type='induced'", stacklevel=3)
            options["subgraph_type"] = "induced"
        return KernelSampler(data, schema, **options)

    @staticmethod
    def _filters_early(data: Any, given: bool | None) -> bool:
        """As PyG infers it, but without its call of `logging.debug`, which configures logging."""
        on_gpu = isinstance(data, Data | HeteroData) and data.is_cuda
        return not on_gpu if given is None else given

    def _finish_init(
        self, schema: Schema, arguments: dict[str, Any], kwargs: dict[str, Any]
    ) -> None:
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        inferred = "filter_per_worker", "neg_sampling"
        self.__dict__.update({k: v for k, v in arguments.items() if k not in inferred})
        # DataLoader has stored a bound method, and that cycle would keep a dropped pool running.
        del self.__dict__["collate_fn"]
        self._schema = schema
        if kwargs.get("sampler") is None:
            self.sampler.set_epoch = EpochListener()
        self._stores_travel = arguments["filter_per_worker"] is True
        self._progress = Progress(0)  # of the latest iterator, or of the next one if `_pending`
        self._pending = True
        self._maybe_runtime: Runtime | None = None
        if is_native(sampler := self._graph_sampler):
            sampler.kernel_draw(self.input_data, self._neg_sampling)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_neighbors" and "_schema" in self.__dict__:
            self._graph_sampler.num_neighbors = value
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_maybe_runtime": None, "_progress": copy.deepcopy(self._progress)}

    @property
    def _runtime(self) -> Runtime:
        if self._maybe_runtime is None or self._maybe_runtime.owner != os.getpid():
            self.__dict__["_maybe_runtime"] = (
                Runtime()
            )  # Past Lightning, which replays assignments.
        assert self._maybe_runtime is not None
        return self._maybe_runtime

    # Iteration

    def __iter__(self) -> EpochIterator:
        progress = self._progress
        progress = copy.deepcopy(progress) if self._pending else Progress(progress.epoch + 1)
        rank = rank_and_world()[0]
        if progress.key is None:
            seeded = self.seed is not None
            progress.key = derive(self.seed, progress.epoch) if seeded else draw_key(self.generator)
        elif progress.rank != rank:  # All ranks resume from one's state, but have other seeds.
            progress.checksum = None
        progress.rank = rank
        iterator = EpochIterator(self, self._runtime, progress)
        self.__dict__.update(_progress=progress, _pending=False)
        self._runtime.tally.epoch = progress.epoch
        return iterator

    def _get_iterator(self) -> EpochIterator:
        return SteadyBase.__iter__(self)

    def filter_fn(self, out: Any) -> Any:
        """Turn a sampler's output into a batch, in this process."""
        if self.transform_sampler_output is not None:
            out = self.transform_sampler_output(out)
        drawn = from_output(out, self._schema, self._graph_sampler.edge_permutation)
        assert drawn.metadata is not None
        assembler = Assembler(self.data, self._schema, self.custom_cls)
        labels = [*drawn.extras, *self._labeller()(drawn.metadata)]
        fields = assembler.gather(drawn.sample, [], labels, BatchAllocator(self._runtime.blocks, 1))
        batch = assembler.complete(drawn.sample, fields)
        return batch if self.transform is None else self.transform(batch)

    def _overrides(self, name: str) -> bool:
        owner = next(cls for cls in type(self).__mro__ if name in vars(cls))
        built_in = owner is SteadyBase or owner.__module__.startswith("torch_geometric.")
        return name in self.__dict__ or not built_in

    def _runs_whole(self) -> bool:
        """Whether workers must have the loader itself, and call `collate_fn` as PyG's do."""
        if self._overrides("collate_fn") or self._overrides("filter_fn"):
            return True
        if not self.filter_per_worker:  # Then this hook, like all of `filter_fn`, is the trainer's.
            return self.transform_sampler_output is not None
        return self._stores_travel and not isinstance(self.data, Data | HeteroData)

    def _stand_in(self: Self) -> Self | SamplingPart:
        """Return a copy for the workers, without what changes from epoch to epoch."""
        if not self.filter_per_worker and not self._overrides("collate_fn"):
            return SamplingPart(self._graph_sampler, self._neg_sampling, self.input_data)
        if self.num_workers == 0:
            return self
        twin = copy.copy(self)
        changes = {"sampler": None, "batch_sampler": None, "generator": None}
        twin.__dict__.update(changes, _progress=Progress(0), _pending=True)
        with contextlib.suppress(TypeError):
            twin.__dict__["batch_sampler"] = range(len(self))  # So that `len()` still works.
        return twin

    def _user_code(self) -> tuple[Any, ...]:
        hooks = self.transform, self.transform_sampler_output, self.worker_init_fn
        return (
            *hooks,
            self._graph_sampler,
            self.__dict__.get("collate_fn"),
            self.__dict__.get("filter_fn"),
        )

    def _describe(self) -> str:
        kind = self.input_data.input_type
        seeds = f"{len(self.dataset):,} {'edges' if self._is_link else 'nodes'}"
        return (
            f"{type(self).__name__} over {seeds}{'' if kind is None else f' of {kind!r}'}, "
            f"batch_size={self.batch_size}, num_workers={self.num_workers}"
        )

    # Supervision

    def stats(self) -> Stats:
        """Return a snapshot of the pool's pids, the loader's counts and the path of its log."""
        return self._runtime.stats()

    def memory_plan(self) -> MemoryPlan:
        """Return the bytes that this loader is expected to add to memory. It starts no process."""
        return plan_memory(self)

    def close(self) -> None:
        """End the pool and free its memory. Never required, and the next `iter()` starts anew."""
        self._runtime.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def replay(self, record: Mapping[str, Any]) -> Any:
        """Compute a batch again in this process, where a debugger can reach it.

        Args:
            record: an error's `record`, or an incident of the log that has one.
        """
        task = Task.from_record(record)
        check_ids(task.positions, len(self.dataset), "the record's positions")
        return Recipe(self).compute(task, BatchAllocator(self._runtime.blocks, 1))

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """Return where the latest iterator is. Its "epoch" is the one that a resumed run is in."""
        return state.dump(self._progress, describe_setup(self))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on from where `state_dict()` was called."""
        self.__dict__.update(_progress=state.load(state_dict, describe_setup(self)), _pending=True)

    # PyG's own versions of these set `worker_init_fn` to a method, which would send every worker
    # the whole loader.

    @contextlib.contextmanager
    def enable_cpu_affinity(self, loader_cores: Any = None) -> Iterator[None]:
        """Pin each worker to a core, or to a list of cores."""
        original = self.worker_init_fn
        with super().enable_cpu_affinity(loader_cores):
            cores = [tuple(c) if isinstance(c, list | tuple) else (c,) for c in self.loader_cores]
        self.worker_init_fn = original
        with self._workers_have(_worker_cores=tuple(cores)):
            yield

    @contextlib.contextmanager
    def enable_multithreading(self, worker_threads: int | None = None) -> Iterator[None]:
        """Let user code in each worker use this many of torch's threads."""
        check_count("num_workers", self.num_workers, least=1)
        if worker_threads is None:
            worker_threads = max(1, torch.get_num_threads() // self.num_workers)
        check_count("worker_threads", worker_threads, least=1)
        with self._workers_have(_worker_threads=worker_threads):
            yield

    @contextlib.contextmanager
    def enable_memory_log(self) -> Iterator[None]:
        """Does nothing: the watchdog log always records each worker's memory."""
        yield

    @contextlib.contextmanager
    def _workers_have(self, **settings: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in settings}
        self.__dict__.update(settings)
        try:
            yield
        finally:
            self.__dict__.update(before)
