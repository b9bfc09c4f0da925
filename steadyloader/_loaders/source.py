"""A loader as the engine sees it during one epoch."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.loader import LinkLoader, NodeLoader

from steadyloader._compat.pyg import GRAPH_REDUCERS
from steadyloader._engine.stages import Plan, Stage
from steadyloader._features.assemble import has_late_columns
from steadyloader._features.live_graph import LiveGraph
from steadyloader._features.stamp import Stamp
from steadyloader._kernels.gather import stream
from steadyloader._loaders import steps
from steadyloader._loaders.config import LoaderConfig
from steadyloader._loaders.plan import (
    EDITED,
    FEATURES_STAY,
    FILTERS_LATE,
    FORKS_ARE_STALE,
    GRAPH_ON_A_DEVICE,
    NO_WORKERS,
    STORE_ON_A_DEVICE,
    Obstacle,
    Situation,
    plan,
)
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.parcel import INLINE_BYTES
from steadyloader._memory.slots import memmove
from steadyloader._memory.tensors import is_plain
from steadyloader._pool.worker.preload import Preload
from steadyloader._pool.worker.results import ResultFormat
from steadyloader._samplers.kernel_sampler import KernelSampler
from steadyloader._watch.notices import Unsupervised

BYTES_PER_SAMPLED_NODE = 32  # in a worker's reply: the node's id, and the edge that found it
# The attributes that only the trainer reads. Changing them does not restart persistent workers.
_OF_THE_ORDER = "sampler", "batch_sampler", "generator", "name", "seed"


class GraphSource:
    """A graph loader's `BatchSource`. Its options are fixed, but each `next()` rereads `data`."""

    def __init__(self, loader: NodeLoader | LinkLoader, config: LoaderConfig) -> None:
        self._loader, self.config = loader, config
        self.graph = LiveGraph(
            loader.data, config.schema, config.custom_cls, is_read_ahead=config.has_workers
        )
        # Workers for user code have the script's memory, and so the features. They make whole
        # batches unless `_why_features_stay` finds an obstacle.
        needs_user_workers = (
            config.sampler.is_user_code or config.collate is not None or config.has_worker_init_fn
        )
        has_stores = isinstance(loader.data, tuple | list)
        has_user_code = needs_user_workers or has_stores or config.transform is not None
        self._workers_have_features = (
            has_user_code and config.has_workers and not self._why_features_stay()
        )
        self._has_user_workers = needs_user_workers or self._workers_have_features
        if config.has_workers and not self._workers_have_features:
            self.graph.files = MappedFiles()
        if self._has_user_workers and self.graph.silent_edits is not None:
            self.graph.silent_edits.is_needed = True

    def __len__(self) -> int:
        return len(self._loader)

    def delivering(self, batch: object) -> None:
        if (silent_edits := self.graph.silent_edits) is not None:
            silent_edits.watch_rows_of(batch)

    def close(self) -> None:
        self.graph.store_state = self.graph.silent_edits = None

    def plan(self, without_workers: bool = False) -> Plan:
        config, stages = self.config, self._stages(without_workers)
        select, is_ours = steps.Select(config.seeds), config.collate is None
        preloads = config.sampler.preloads | self._preloads()  # Each of them loads `stream` too.
        copy_large = stream if preloads else memmove
        return Plan(
            select=select if is_ours else np.ndarray.tolist,
            stages=stages,
            seeds=select.seeds,
            preloads=preloads,
            files=self.graph.files,
            revision=self.graph.edits,
            unsupervised_reads=self._unsupervised_reads() if is_ours else None,
            expansion=self.graph.assembler.widest_row / BYTES_PER_SAMPLED_NODE if is_ours else 0.0,
            may_sample_early=is_ours and not config.sampler.is_user_code,
            result_format=ResultFormat(self._constants(), GRAPH_REDUCERS, copy_large),
            state=self._state,
            prepare_fork=self._prepare_fork,
        )

    def _stages(self, without_workers: bool = False) -> tuple[Stage, ...]:
        config, is_edited = self.config, bool(self.graph.edits)
        obstacles = [NO_WORKERS] if without_workers or not config.has_workers else []
        if is_edited and self._workers_have_features and not config.has_worker_init_fn:
            obstacles.append(FORKS_ARE_STALE)
        obstacles += self._why_features_stay() + [EDITED] * is_edited
        situation = Situation(self._has_user_workers, obstacles)
        functions = steps.functions_for(config, self.graph)
        if config.pins and FEATURES_STAY.isdisjoint(obstacles):
            functions["pin"] = steps.Pin.of(situation)
        return plan(functions, situation)

    def _why_features_stay(self) -> list[Obstacle]:
        """Return the reasons why the trainer, and not a worker, must gather the features."""
        holds = {
            FILTERS_LATE: not self.config.filter_per_worker,
            STORE_ON_A_DEVICE: self.graph.store_needs_trainer,
            GRAPH_ON_A_DEVICE: has_late_columns(self.graph.data),
        }
        return [obstacle for obstacle in holds if holds[obstacle]]

    def is_current(self, running: Plan) -> bool:
        """Whether the running plan still holds. An edit of the graph may move its stages."""
        self.graph.refresh(self._loader.data)
        if self.graph.edits == running.revision or not running.uses_workers:
            return True
        return [s.place for s in self._stages()] == [s.place for s in running.stages]

    def _unsupervised_reads(self) -> Unsupervised | None:
        if not (names := self.graph.assembler.files_read_here):
            return None
        reason = (
            "its file's mapping has been edited (under gVisor, it may have been), or the file "
            "cannot be opened again within `ulimit -n`"
        )
        return Unsupervised(f"reading {names[0]!r} from disk", reason, is_known=False)

    # For workers that make whole batches

    @property
    def _workers_gather(self) -> bool:
        return self._workers_have_features and self.config.collate is None and not self.graph.edits

    def _preloads(self) -> set[Preload]:
        if not self._workers_have_features:
            return set()
        is_ragged = self.config.collate is not None or self.graph.assembler.has_ragged_columns
        return {Preload(__name__), Preload("steadyloader._kernels.gather", "load", (is_ragged,))}

    def _constants(self) -> list[Tensor]:
        """Return the graph-level tensors, which would otherwise be sent with every batch."""
        if not self._workers_gather or (skeleton := self.graph.assembler.skeleton) is None:
            return []
        values = (value for store in skeleton.stores for value in store.values())
        return [v for v in values if type(v) is Tensor and is_plain(v) and v.nbytes > INLINE_BYTES]

    def _state(self) -> object:
        """Return a value that changes when persistent workers would be out of date."""
        return self.graph.state, Stamp(public_attributes(self._loader, but="data"))

    def _prepare_fork(self) -> list[tuple[int, int]]:
        return self.graph.assembler.prepare_fork() if self._workers_gather else []


def public_attributes(loader: DataLoader[object], but: str = "") -> Iterator[object]:
    """Yield what a loader's workers may use of it: its dataset, its transform and its options."""
    for name, value in list(vars(loader).items()):
        if not name.startswith("_") and name not in (*_OF_THE_ORDER, but):
            # A method of the loader would lead back to all of its attributes.
            yield value.__func__ if getattr(value, "__self__", None) is loader else value
            if isinstance(value, KernelSampler):  # Its fan-out may have been edited in place.
                yield repr(value.options())
