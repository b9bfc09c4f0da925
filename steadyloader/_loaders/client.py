"""What all our loaders have in common: a runtime, its reports, resuming and replaying."""

import copy
import mmap
import os
import pickle
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from torch.utils.data import DataLoader, get_worker_info

from steadyloader._compat.lightning import checkpoint_being_saved
from steadyloader._compat.torch import is_fetching
from steadyloader._compat.torch_versions import can_pin
from steadyloader._engine.epoch import state
from steadyloader._engine.epoch.order import OrderConfig
from steadyloader._engine.epoch.progress import Epochs
from steadyloader._engine.epoch.shard import ShardSampler
from steadyloader._engine.executors.inline import InlineExecutor
from steadyloader._engine.iterator import EpochIterator
from steadyloader._engine.runtime import Runtime
from steadyloader._engine.stages import BatchSource
from steadyloader._engine.tickets import Task
from steadyloader._errors import warn
from steadyloader._overrides import watchdog_in_force
from steadyloader._pool.config import PoolConfig
from steadyloader._settings import Watchdog
from steadyloader._version import __version__
from steadyloader._watch.counters import Stats
from steadyloader._watch.metrics import metrics_of
from steadyloader._watch.notices import UnsupervisedError

Self = TypeVar("Self", bound="EngineClient")


class EngineClient:
    """The base of our loaders: a subclass describes an epoch, and this class has the engine run it.

    Lightning records attribute assignments to a loader and replays them on its copy of the loader.
    State that a copy must not share is therefore written directly to `__dict__`.
    """

    name: str | None = None
    watchdog: Watchdog | None
    _built_at: str | None = None
    _epochs: Epochs
    _maybe_runtime: Runtime | None = None
    # A flag in shared memory, so that another DataLoader's forked workers do not repeat a warning.
    _has_warned: mmap.mmap | None = None

    def _source(self, *, has_workers: bool, pins: bool) -> BatchSource:
        raise NotImplementedError

    def _order(self) -> OrderConfig:
        raise NotImplementedError

    def _pool_config(self) -> PoolConfig:
        raise NotImplementedError

    def _setup(self, *, follows_edits: bool) -> dict[str, object]:
        """Return all that must be equal for a saved state to mean the same batches.

        With `follows_edits` it describes the graph that the next `iter()` would sample.
        """
        raise NotImplementedError

    def _check_record(self, task: Task) -> None:
        raise NotImplementedError

    def _start_afresh(self, built_at: str | None) -> None:
        runtime = Runtime(built_at)  # Created now, so that loaders are numbered as they are built.
        self.__dict__.update(_built_at=built_at, _maybe_runtime=runtime, _epochs=Epochs())
        self.__dict__["_has_warned"] = mmap.mmap(-1, 1)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self)._for_unpickling, (__version__,), self.__getstate__()

    @classmethod
    def _for_unpickling(cls: type[Self], version: str) -> Self:
        """Check the version before pickle looks up private classes, which any release may move."""
        if version != __version__:
            raise pickle.UnpicklingError(
                f"this loader was pickled by steadyloader {version}, and cannot be loaded by "
                f"{__version__}. Store its state_dict(), and build the loader again."
            )
        return object.__new__(cls)

    def __getstate__(self) -> dict[str, object]:
        afresh = {"_maybe_runtime": None, "_has_warned": None}
        return {**self.__dict__, **afresh, "_epochs": copy.deepcopy(self._epochs)}

    def __setstate__(self, attributes: dict[str, object]) -> None:
        self.__dict__.update(attributes, _has_warned=mmap.mmap(-1, 1))

    @property
    def _runtime(self) -> Runtime:
        if (runtime := self._maybe_runtime) is None or runtime.owner != os.getpid():
            runtime = self.__dict__["_maybe_runtime"] = Runtime(self._built_at)
        name = self.name if isinstance(self.name, str) else None
        runtime.monitor.identity = runtime.monitor.identity._replace(name=name)
        return runtime

    # Iteration

    def _source_options(self, loader: DataLoader[object]) -> dict[str, bool]:
        """Return the arguments of `_source`, and warn of options that cannot be followed."""
        has_workers, pins = uses_workers(loader), pins_memory(loader)
        if loader.num_workers and not has_workers:
            self._runtime.notices.warn(
                f"SteadyLoader's workers need Linux. On {sys.platform} the same batches are "
                "computed in this process, without supervision."
            )
        if loader.pin_memory and not pins:
            warn("pin_memory=True has no effect without an accelerator that can pin memory")
        return {"has_workers": has_workers, "pins": pins}

    def _iterate(self, source: BatchSource) -> EpochIterator:
        order, pool = self._order(), self._pool_config()
        return EpochIterator(source, order, pool, self._runtime, self._epochs)

    def _pool_config_of(self, loader: DataLoader[object], contents: str) -> PoolConfig:
        dataset: Any = loader.dataset
        context = loader.multiprocessing_context
        return PoolConfig(
            num_workers=loader.num_workers,
            watchdog=watchdog_in_force(self.watchdog),
            description=f"{type(loader).__name__} over {contents}, "
            f"batch_size={loader.batch_size}, num_workers={loader.num_workers}",
            dataset=dataset,
            timeout=loader.timeout,
            prefetch_factor=loader.prefetch_factor or 2,
            persistent=loader.persistent_workers,
            worker_init_fn=loader.worker_init_fn,
            in_order=getattr(loader, "in_order", True),  # DataLoader has it from torch 2.6.
            spawns=context is not None and context.get_start_method() != "fork",
        )

    def _warn_if_bypassed(self) -> None:
        """Warn if a plain DataLoader is calling this loader's methods, which bypasses the pool."""
        if is_fetching():
            self._warn_of_bypass(
                "Another DataLoader, such as a ZipLoader or one from accelerator.prepare(), is "
                "making this loader's batches past its pool, without supervision. Wrap that outer "
                "loader: steadyloader.supervise(outer)."
            )

    def _warn_of_bypass(self, message: str) -> None:
        if watchdog_in_force(self.watchdog).on_unsupervised == "raise":
            raise UnsupervisedError(f'{message} This loader has on_unsupervised="raise".')
        worker = get_worker_info()
        flag = self.__dict__["_has_warned"] = self._has_warned or mmap.mmap(-1, 1)
        if not flag[0] and (worker is None or worker.id == 0):
            flag[0] = 1
            warn(message)

    # Supervision

    def stats(self) -> Stats:
        """Return a snapshot of the pool's pids, the loader's counts and the path of its log."""
        return self._runtime.stats()

    def metrics(self) -> dict[str, int | float]:
        """Return counts, waits and memory as a flat dict, for W&B, TensorBoard or MLflow."""
        return metrics_of(self._runtime.monitor)

    def close(self) -> None:
        """End the pool and free its memory. Never required, and the next `iter()` starts anew."""
        self._runtime.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def replay(self, record: Mapping[str, object]) -> Any:
        """Compute a batch again in this process, where a debugger can reach it.

        Args:
            record: an error's `record`, or an incident of the log that has one.
        """
        task = Task.from_record(record)
        self._check_record(task)
        plan = self._source(has_workers=False, pins=False).plan()
        return InlineExecutor(plan, self._runtime.buffers).finish(task)

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """Return where the latest epoch is. Its "epoch" is the one that a resumed run is in."""
        untrained, ends_epoch = checkpoint_being_saved()
        progress, iterations = self._epochs.to_save(untrained, ends_epoch=ends_epoch)
        return state.dump(progress, iterations, self._setup(follows_edits=progress.key is None))

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Make the next `iter()` go on from where `state_dict()` was called."""
        order = self._order()
        setup = self._setup(follows_edits=True)
        loaded = state.load(state_dict, setup, order.fixed_length, is_elastic=order.is_elastic)
        self._epochs.load(*loaded)
        # The loaded state overrides any earlier call of `set_epoch()`.
        if isinstance(order.sampler, ShardSampler):
            order.sampler.is_announced = False


def uses_workers(loader: DataLoader[object]) -> bool:
    return loader.num_workers > 0 and sys.platform == "linux"


def pins_memory(loader: DataLoader[object]) -> bool:
    return bool(loader.pin_memory) and can_pin()
