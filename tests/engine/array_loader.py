"""The least that a loader on the engine takes. Its batches pass through shared memory."""

from torch.utils.data import BatchSampler, SequentialSampler

from steadyloader import Watchdog
from steadyloader._engine.epoch.order import OrderConfig
from steadyloader._engine.epoch.progress import Epochs
from steadyloader._engine.iterator import EpochIterator
from steadyloader._engine.runtime import Runtime
from steadyloader._engine.stages import Place, Plan, Stage
from steadyloader._pool.config import PoolConfig
from steadyloader._pool.worker.preload import Preload
from tests.engine import array_stages


class ArrayLoader:
    """A batch is an array that starts with its own number.

    Unless it `forks`, the transform counts as our own code, and runs in a clean template's workers.
    """

    def __init__(self, transform=lambda rows: rows, num_workers=0, watchdog=None, forks=False):
        self.transform, self.num_workers, self.watchdog = transform, num_workers, watchdog
        self.timeout, self.worker_init_fn, self.forks, self.persistent = 0, None, forks, True
        self._runtime, self._epochs = Runtime(), Epochs()
        self.stats, self.close = self._runtime.stats, self._runtime.close

    def __len__(self):
        return 15

    def __iter__(self):
        dataset = range(len(self))
        batches = BatchSampler(SequentialSampler(dataset), 1, drop_last=False)
        order = OrderConfig(batches, len(self), seed=0, generator=None, in_order=True)
        options = {"timeout": self.timeout, "worker_init_fn": self.worker_init_fn}
        options["persistent"] = self.persistent and self.forks
        pool = PoolConfig(self.num_workers, self.watchdog or Watchdog(), "", dataset, **options)
        return EpochIterator(_Source(self), order, pool, self._runtime, self._epochs)

    def plan(self, without_workers=None):
        worker = Place.WORKER if self.num_workers and not without_workers else Place.CALLER
        gathers = worker if self.forks or worker is Place.CALLER else Place.THREAD
        stages = (
            Stage("sample", array_stages.sample, worker),
            Stage("transform", array_stages.Transform(self.transform), worker, self.forks),
            Stage("gather", array_stages.gather, gathers),
        )
        preloads = frozenset(map(Preload, [array_stages.__name__, "numpy.random", "stress.faults"]))
        return Plan(lambda positions: positions, stages, preloads=preloads)

    def is_current(self, _plan):
        return True


class _Source:
    def __init__(self, loader):
        self.plan, self.is_current, self._length = loader.plan, loader.is_current, len(loader)

    def __len__(self):
        return self._length

    def delivering(self, _batch):
        pass

    def close(self):
        pass
