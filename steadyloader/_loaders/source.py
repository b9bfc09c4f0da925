"""A loader as the engine sees it during one epoch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.loader import LinkLoader, NodeLoader

from steadyloader._compat.pyg import GRAPH_REDUCERS
from steadyloader._engine.stages import Place, Plan, Stage, Unsupervised
from steadyloader._features.live_graph import LiveGraph
from steadyloader._features.stamp import Stamp
from steadyloader._loaders import steps
from steadyloader._loaders.config import LoaderConfig
from steadyloader._loaders.plan import (
    EDITED,
    FILTERS_LATE,
    NO_WORKERS,
    ON_A_DEVICE,
    STORE_ON_A_DEVICE,
    plan,
    workers_have_features,
)
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.parcel import INLINE_BYTES
from steadyloader._memory.tensors import is_plain
from steadyloader._samplers.neighbors import KernelSampler
from steadyloader._worker.preload import Preload
from steadyloader._worker.results import ResultFormat

_USER_CODE = {
    "sample": "the sampler or collate_fn",
    "filter": "filter_fn",
    "read stores": "the feature store",
    "transform": "the transform",
}
_MOVE_TO_THE_STEP = (
    "To have it supervised, keep such tensors apart, and index them in the training step."
)
_REMEDIES = {
    EDITED: "The next iter() is supervised again; to keep it so, edit only between epochs.",
    ON_A_DEVICE: _MOVE_TO_THE_STEP,
    STORE_ON_A_DEVICE: _MOVE_TO_THE_STEP,
}
# Only the trainer reads these, so persistent workers outlast a change of them.
_OF_THE_ORDER = "sampler", "batch_sampler", "generator", "name", "seed"


class GraphSource:
    """The options are frozen in `config`. Only `loader.data` is read again, at each `next()`."""

    def __init__(self, loader: NodeLoader | LinkLoader, config: LoaderConfig) -> None:
        self._loader, self.config = loader, config
        graph = self.graph = LiveGraph(
            loader.data, config.schema, config.custom_cls, is_read_ahead=config.has_workers
        )
        self._workers_had_features = workers_have_features(config, graph)
        if config.has_workers and not self._workers_had_features:
            graph.files = MappedFiles()

    def __len__(self) -> int:
        return len(self._loader)

    def delivering(self, batch: object) -> None:
        if (silent_edits := self.graph.silent_edits) is not None:
            silent_edits.watch_rows_of(batch)

    def close(self) -> None:
        self.graph.store_state = self.graph.silent_edits = None

    def plan(self, fallback: str | None = None) -> Plan:
        config, stages = self.config, self._stages(fallback)
        select = steps.Select(config.seeds)
        return Plan(
            select if config.collate is None else np.ndarray.tolist,
            tuple(stages),
            select.seeds,
            config.sampler.preloads | self._preloads(),
            self.graph.files,
            self.graph.edits,
            tuple(self._unsupervised(stages)),
            ResultFormat(self._constants(), GRAPH_REDUCERS),
            self._state,
            self._prepare_fork,
        )

    def _stages(self, fallback: str | None = None) -> list[Stage]:
        """Workers have the graph as it was at `iter()`, so after an edit they cannot go on."""
        if self.graph.edits and self._workers_had_features and not self.config.has_worker_init_fn:
            fallback = fallback or EDITED
        return plan(self.config, self.graph, fallback)

    def is_current(self, running: Plan) -> bool:
        """After an edit, only a plan that reads the graph at `next()`, as it now must, can stay."""
        self.graph.refresh(self._loader.data)
        if self.graph.edits == running.revision or not running.uses_workers:
            return True
        return [s.place for s in self._stages()] == [s.place for s in running.stages]

    def _unsupervised(self, stages: list[Stage]) -> Iterator[Unsupervised]:
        for stage in stages:
            if stage.is_user_code and stage.place is not Place.WORKER:
                is_requested = stage.reason in (NO_WORKERS, FILTERS_LATE)
                remedy = _REMEDIES.get(stage.reason, "")
                yield Unsupervised(_USER_CODE[stage.name], stage.reason, is_requested, remedy)
        if self.config.collate is None and (names := self.graph.assembler.files_read_here):
            reason = (
                "its file's mapping has been edited (under gVisor, it may have been), or the file "
                "cannot be opened again within `ulimit -n`"
            )
            yield Unsupervised(f"reading {names[0]!r} from disk", reason, is_known=False)

    # For workers that make whole batches

    @property
    def _workers_gather(self) -> bool:
        return self._workers_had_features and self.config.collate is None and not self.graph.edits

    def _preloads(self) -> set[Preload]:
        if not self._workers_had_features:
            return set()
        return {Preload(__name__), Preload("steadyloader._sampling.gather", "load")}

    def _constants(self) -> list[Tensor]:
        """Return the graph-level tensors, which would otherwise be sent with every batch."""
        if not self._workers_gather or (skeleton := self.graph.assembler.skeleton) is None:
            return []
        values = (value for store in skeleton.stores for value in store.values())
        return [v for v in values if type(v) is Tensor and is_plain(v) and v.nbytes > INLINE_BYTES]

    def _state(self) -> object:
        return self.graph.state, Stamp(public_attributes(self._loader, but="data"))

    def _prepare_fork(self) -> list[tuple[int, int]]:
        return self.graph.assembler.prepare_fork() if self._workers_gather else []


def public_attributes(loader: DataLoader[Any], but: str = "") -> Iterator[object]:
    """Yield what a loader's workers may use of it: its dataset, its transform and its options."""
    for name, value in list(vars(loader).items()):
        if not name.startswith("_") and name not in (*_OF_THE_ORDER, but):
            # A method of the loader would lead back to all of its attributes.
            yield value.__func__ if getattr(value, "__self__", None) is loader else value
            if isinstance(value, KernelSampler):  # Its fan-out may have been edited in place.
                yield repr(value.options())
