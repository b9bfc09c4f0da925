"""A loader as the engine sees it during one epoch."""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor
from torch_geometric.loader import LinkLoader, NodeLoader

from steadyloader._engine.stages import Place, Plan, Stage, Unsupervised
from steadyloader._features.live_graph import LiveGraph
from steadyloader._loaders import shortcut, steps
from steadyloader._loaders.config import LoaderConfig
from steadyloader._loaders.plan import FILTERS_LATE, NO_WORKERS, plan, with_shortcut
from steadyloader._memory.files import MappedFiles
from steadyloader._memory.parcel import INLINE_BYTES
from steadyloader._worker.preload import Preload

_USER_CODE = {
    "sample": "the sampler or collate_fn",
    "filter": "filter_fn",
    "read stores": "the feature store",
    "transform": "the transform",
}


class GraphSource:
    """The options are frozen in `config`. Only `loader.data` is read again, at each `next()`."""

    def __init__(self, loader: NodeLoader | LinkLoader, config: LoaderConfig) -> None:
        self._loader, self.config, self._code_is_picklable = loader, config, True
        files = MappedFiles() if config.has_workers else None
        self.graph = LiveGraph(loader.data, config.schema, config.custom_cls, files)

    def __len__(self) -> int:
        return len(self._loader)

    def plan(self, *, code_is_picklable: bool = True) -> Plan:
        config, graph, self._code_is_picklable = self.config, self.graph, code_is_picklable
        if isinstance(config.collate, steps.Collate):  # Its copy of the loader has a `data` too.
            vars(config.collate.loader)["data"] = graph.data
        planned = plan(config, graph, code_is_picklable=code_is_picklable)
        stages, short_way = with_shortcut(planned, config, graph)
        preloads = config.sampler.preloads
        if any(stage.is_user_code and stage.place is Place.WORKER for stage in stages):
            preloads |= {Preload(shortcut.__name__)}
        select = steps.Select(config.seeds)
        return Plan(
            select if config.collate is None else np.ndarray.tolist,
            tuple(stages),
            select.seeds,
            preloads,
            self._constants(planned[-1 - config.pins]),
            graph.files,
            graph.edits,
            tuple(self._unsupervised(stages)),
            short_way,
        )

    def _unsupervised(self, stages: list[Stage]) -> Iterator[Unsupervised]:
        for stage in stages:
            if stage.is_user_code and stage.place is not Place.WORKER:
                is_requested = stage.reason in (NO_WORKERS, FILTERS_LATE)
                yield Unsupervised(_USER_CODE[stage.name], stage.reason, is_requested)
        if self.config.collate is None and (names := self.graph.assembler.files_read_here):
            reason = (
                "its file's mapping has been edited (under gVisor, it may have been), or the file "
                "cannot be opened again within `ulimit -n`"
            )
            yield Unsupervised(f"reading {names[0]!r} from disk", reason, is_known=False)

    def _constants(self, last: Stage) -> tuple[object, ...]:
        """Return what a transform's worker would otherwise be sent with every batch."""
        if (last.name, last.place) != ("transform", Place.WORKER):
            return ()
        if (assembler := self.graph.assembler).skeleton is None:
            return ()
        values = (value for store in assembler.skeleton.stores for value in store.values())
        arrays = (v for v in values if isinstance(v, Tensor | np.ndarray) and not self.graph.edits)
        large = (a for a in arrays if math.prod(a.shape) * a.itemsize > INLINE_BYTES)
        return type(assembler.skeleton), *assembler.item_types, *large

    def is_current(self, running: Plan) -> bool:
        """After an edit, only a plan that reads the graph at `next()`, as it now must, can stay."""
        self.graph.refresh(self._loader.data)
        if self.graph.edits == running.revision or not running.uses_workers:
            return True
        now = plan(self.config, self.graph, code_is_picklable=self._code_is_picklable)
        copied = isinstance(self.config.collate, steps.Collate)
        return not copied and [s.place for s in now] == [s.place for s in running.stages]
