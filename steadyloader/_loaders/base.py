"""What SteadyLoader and SteadyLinkLoader have in common."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import BaseSampler, NegativeSampling

from steadyloader._compat.torch_versions import current_device
from steadyloader._engine.epoch.order import EpochListener, OrderConfig
from steadyloader._engine.iterator import EpochIterator
from steadyloader._engine.tickets import Task
from steadyloader._features.assemble import Assembler
from steadyloader._graph.schema import Schema
from steadyloader._kernels.checks import check_ids
from steadyloader._loaders.arguments import follow_assignment
from steadyloader._loaders.client import EngineClient, pins_memory, uses_workers
from steadyloader._loaders.config import Labeller, LoaderConfig
from steadyloader._loaders.identity import describe_setup
from steadyloader._loaders.memory_plan import MemoryPlan, MemoryPlanner
from steadyloader._loaders.origin import building_line
from steadyloader._loaders.source import GraphSource
from steadyloader._loaders.steps import Collate, CollateSample
from steadyloader._memory import tensors
from steadyloader._memory.buffers import BatchAllocator
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.headroom import naming_limits
from steadyloader._samplers.kernel_sampler import KernelSampler, is_native
from steadyloader._samplers.outputs import Output, from_output
from steadyloader._samplers.protocol import CallSampler, epoch_sampler
from steadyloader._settings import check_count

if TYPE_CHECKING:
    from torch_geometric.loader import NodeLoader as _PyGLoader
else:
    _PyGLoader = object


class SteadyBase(EngineClient, _PyGLoader):
    """A mixin that precedes PyG's loader class, and replaces its sampling and iteration."""

    worker_init_fn: Callable[[int], None] | None
    _is_link: bool
    _schema: Schema
    _worker_cores: tuple[tuple[int, ...], ...] | None = None
    _worker_threads = 1

    @property
    def _graph_sampler(self) -> BaseSampler:
        return self.link_sampler if self._is_link else self.node_sampler

    @property
    def _neg_sampling(self) -> NegativeSampling | None:
        return self.neg_sampling if self._is_link else None

    def _labeller(self) -> Labeller:
        """Return a function from a sampler's metadata to batch attributes, such as `input_id`."""
        raise NotImplementedError

    def _finish_init(
        self, schema: Schema, arguments: Mapping[str, object], kwargs: Mapping[str, object]
    ) -> None:
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        inferred = "filter_per_worker", "neg_sampling", "name"
        self.__dict__.update({k: v for k, v in arguments.items() if k not in inferred})
        if arguments["name"] is not None:  # A subclass may have set one already.
            self.__dict__["name"] = arguments["name"]
        # DataLoader has stored the bound method `self.collate_fn`. That reference cycle would keep
        # the pool running after the script drops the loader.
        del self.__dict__["collate_fn"]
        self._schema = schema
        if kwargs.get("sampler") is None:
            self.sampler.set_epoch = EpochListener()
        # With an explicit `filter_per_worker=True`, workers run the whole `collate_fn` on a store.
        self._asks_to_filter_in_workers = arguments["filter_per_worker"] is True
        self._start_afresh(building_line(self))
        # Raise for invalid negative sampling options now, and not only at `iter()`.
        if is_native(sampler := self._graph_sampler):
            sampler.kernel_step(self.input_data, self._neg_sampling)

    def __setattr__(self, name: str, value: object) -> None:
        if "_epochs" in self.__dict__:
            follow_assignment(self._graph_sampler, self.__dict__, name, value)
        super().__setattr__(name, value)

    # Iteration

    def __iter__(self) -> EpochIterator:
        with naming_limits(starts_a_pool=uses_workers(self)):
            source = self._source(**self._source_options(self))
            if not self._runtime.has_checked_memory:
                self._runtime.has_checked_memory = True
                self._memory_planner(source).warn_if_too_large()
            return self._iterate(source)

    def _get_iterator(self) -> EpochIterator:
        return SteadyBase.__iter__(self)

    def collate_fn(self, index: Tensor | list[int]) -> Any:
        """Sample around the seeds at these positions, in this process."""
        self._warn_if_bypassed()
        return super().collate_fn(index)

    def filter_fn(self, out: Output) -> Any:
        """Turn a sampler's output into a batch, in this process."""
        self._warn_if_bypassed()  # RelBench's loader calls `filter_fn` without `collate_fn`.
        if self.transform_sampler_output is not None:
            out = self.transform_sampler_output(out)
        sampled = from_output(out, self._schema, self._graph_sampler.edge_permutation)
        assert sampled.metadata is not None
        assembler = Assembler(self.data, self._schema, self.custom_cls)
        labels = [*sampled.extras, *self._labeller()(sampled.metadata)]
        empty = functools.partial(tensors.empty, BatchAllocator(self._runtime.buffers, 1))
        outline = assembler.outline(sampled.sample, [], labels)
        assembler.gather(outline, empty, torch.get_num_threads())
        batch = assembler.complete(outline)
        return batch if self.transform is None else self.transform(batch)

    # Snapshots of the loader's options, for one epoch

    def _source(self, *, has_workers: bool, pins: bool) -> GraphSource:
        self._follow_edits()
        return GraphSource(self, self._config(has_workers=has_workers, pins=pins))

    def _follow_edits(self) -> None:
        if isinstance(sampler := self._graph_sampler, KernelSampler):
            sampler.follow_edits(self.data)

    def _config(self, *, has_workers: bool | None = None, pins: bool | None = None) -> LoaderConfig:
        """Snapshot the options. `replay()` and an outer loader override the two arguments."""
        sampler, hook = self._graph_sampler, self.transform_sampler_output
        has_workers = uses_workers(self) if has_workers is None else has_workers
        pins = pins_memory(self) if pins is None else pins
        collate = self._collate_step()
        return LoaderConfig(
            schema=self._schema,
            seeds=self.input_data,
            sampler=epoch_sampler(sampler, self._schema, self.input_data, self._neg_sampling, hook),
            labels=self._labeller(),
            custom_cls=self.custom_cls,
            transform=self.transform,
            filter_per_worker=self.filter_per_worker,
            has_workers=has_workers,
            has_worker_init_fn=self.worker_init_fn is not None,
            pins=pins,
            device=current_device() if pins else 0,
            collate=collate,
            filter_fn=None if collate is None or self.filter_per_worker else self.filter_fn,
        )

    def _collate_step(self) -> Collate | CollateSample | None:
        """Return None unless batches have to pass through `collate_fn` and `filter_fn`."""
        own_collate, own_filter = self._overrides("collate_fn"), self._overrides("filter_fn")
        if not (own_collate or self.filter_per_worker):
            # PyG calls `transform_sampler_output` in `filter_fn`, which here runs in the trainer.
            needed = own_filter or self.transform_sampler_output is not None
            sample = CallSampler(self._graph_sampler, self._neg_sampling)
            return CollateSample(self.input_data, sample) if needed else None
        sends_stores = self._asks_to_filter_in_workers and not isinstance(
            self.data, Data | HeteroData
        )
        if not (own_collate or own_filter or sends_stores):
            return None
        return Collate(self)

    def _overrides(self, name: str) -> bool:
        owner = next(cls for cls in type(self).__mro__ if name in vars(cls))
        built_in = owner is SteadyBase or owner.__module__.startswith("torch_geometric.")
        return name in self.__dict__ or not built_in

    def _order(self) -> OrderConfig:
        batches = self.sampler if self.batch_sampler is None else self.batch_sampler
        in_order = getattr(self, "in_order", True)  # DataLoader has it from torch 2.6.
        has_workers = uses_workers(self)
        workers = has_workers, has_workers and self.persistent_workers
        return OrderConfig(
            batches, len(self.dataset), self.seed, self.generator, in_order, *workers
        )

    def _pool_config(self) -> PoolConfig:
        kind = self.input_data.input_type
        seeds = f"{len(self.dataset):,} {'edges' if self._is_link else 'nodes'}"
        seeds += "" if kind is None else f" of {kind!r}"
        config = self._pool_config_of(self, seeds)
        return dataclasses.replace(config, cores=self._worker_cores, threads=self._worker_threads)

    def _memory_planner(self, source: GraphSource) -> MemoryPlanner:
        sampler, tables = self._graph_sampler, []
        if isinstance(sampler, KernelSampler):
            tables = sampler.tables(self.input_data, self._neg_sampling)
        return MemoryPlanner(source, self._order(), self._pool_config(), tables)

    def memory_plan(self) -> MemoryPlan:
        """Return the bytes that this loader is expected to add to memory. It starts no process."""
        return self._memory_planner(GraphSource(self, self._config())).plan()

    def _check_record(self, task: Task) -> None:
        check_ids(task.positions, len(self.dataset), "the record's positions")

    def _setup(self, *, follows_edits: bool) -> dict[str, object]:
        if follows_edits:
            self._follow_edits()
        return describe_setup(self, self._graph_sampler, self._schema)

    # PyG's versions of the methods below set `worker_init_fn` to a method of the loader. That would
    # count as user code, so the workers would have to be forked from the trainer.

    @contextlib.contextmanager
    def enable_cpu_affinity(
        self, loader_cores: list[list[int]] | list[int] | None = None
    ) -> Iterator[None]:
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
    def _workers_have(self, **settings: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in settings}
        self.__dict__.update(settings)
        try:
            yield
        finally:
            self.__dict__.update(before)
