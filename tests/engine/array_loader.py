"""The least that a loader on the engine takes. Its batches pass through shared memory twice."""

from torch.utils.data import BatchSampler, SequentialSampler

from steadyloader import Watchdog
from steadyloader._engine.iterator import EpochIterator
from steadyloader._engine.order import OrderConfig
from steadyloader._engine.runtime import Runtime
from steadyloader._engine.stages import Place, Plan, PoolConfig, Stage
from steadyloader._engine.state import Epochs
from steadyloader._worker.preload import Preload
from tests.engine import array_stages


class ArrayLoader:
    """A batch is an array that starts with its own number."""

    def __init__(self, transform=lambda rows: rows, num_workers=0, watchdog=None):
        self.transform, self.num_workers, self.watchdog = transform, num_workers, watchdog
        self.timeout, self.worker_init_fn = 0, None
        self._runtime, self._epochs = Runtime(), Epochs()
        self.stats, self.close = self._runtime.stats, self._runtime.close

    def __len__(self):
        return 15

    def __iter__(self):
        dataset = range(len(self))
        batches = BatchSampler(SequentialSampler(dataset), 1, drop_last=False)
        order = OrderConfig(batches, len(self), seed=0, generator=None, in_order=True)
        options = {"timeout": self.timeout, "worker_init_fn": self.worker_init_fn}
        pool = PoolConfig(self.num_workers, self.watchdog or Watchdog(), "", dataset, **options)
        return EpochIterator(self, order, pool, self._runtime, self._epochs)

    def plan(self, *, code_is_picklable):
        worker, thread = (Place.WORKER, Place.THREAD) if self.num_workers else [Place.CALLER] * 2
        stages = (
            Stage("sample", array_stages.sample, worker, ""),
            Stage("gather", array_stages.gather, thread, ""),
            Stage("transform", array_stages.Transform(self.transform), worker, ""),
        )
        preloads = frozenset(map(Preload, [array_stages.__name__, "numpy.random", "stress.faults"]))
        return Plan(lambda positions: positions, stages, preloads=preloads)

    def is_current(self, _plan):
        return True
