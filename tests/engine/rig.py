"""A loader beside a clean twin, for injecting faults into."""

import itertools
import time

from steadyloader import Watchdog
from stress.digest import digest
from stress.faults import Saboteur
from tests.engine.array_loader import ArrayLoader
from tests.support import incidents

OPTIONS = {"input_nodes": "paper", "batch_size": 200, "shuffle": True, "seed": 0}


class Rig:
    """Every batch that it takes is compared with a run without workers or faults.

    With a transform it runs the engine on arrays, unless a `real` loader is asked for. The
    workers of a real one, or with `forks`, are persistent forks of this process.
    """

    def __init__(self, folder=None, workers=2, transform=None, real=False, forks=False, **watchdog):
        self.saboteur = Saboteur(folder) if folder else None
        transform = transform or self.saboteur
        tested = {"transform": transform, "num_workers": workers, "watchdog": Watchdog(**watchdog)}
        if transform and not real:
            loaders = ArrayLoader(**tested, forks=forks), ArrayLoader()
        else:
            from steadyloader import SteadyLoader  # Scripts that need no PyG save its import.
            from tests.graphs import papers

            data = papers(3000, features=32)  # Enough for batches to pass through shared memory.
            tested["persistent_workers"] = bool(workers)
            loaders = [SteadyLoader(data, [5, 5], **OPTIONS, **more) for more in (tested, {})]
        self.loader = loaders[0]
        self._tested, self._clean = (
            itertools.chain.from_iterable(itertools.repeat(x)) for x in loaders
        )
        self._kept = []

    def take(self, count):
        for _ in range(count):
            batch, expected = next(self._tested), digest(next(self._clean))
            self._kept = [*self._kept[-3:], (batch, expected)]
            assert digest(self._kept[0][0]) == self._kept[0][1], "a kept batch was written to"
            assert digest(batch) == expected

    def take_until(self, condition):
        deadline = time.monotonic() + 90
        while not (result := condition()):
            assert time.monotonic() < deadline, incidents(self.loader)
            self.take(1)
        return result

    def inject(self, fault):
        """Return the pid of the worker that the fault fired in."""
        order = self.saboteur.order(fault)
        return self.take_until(lambda: self.saboteur.fired_in(order))

    def incident_of(self, pid):
        def of_its_end():  # Before it, a successor may have told of its predecessor's leak.
            found = [i for i in incidents(self.loader) if i["cause"] != "leak_found"]
            return [i for i in found if i.get("pid") == pid]

        found = self.take_until(of_its_end)
        assert len(found) == 1
        return found[0]

    def assert_recovers(self):
        self.take_until(lambda: len(self.loader.stats().worker_pids) == self.loader.num_workers)
        self.take(20)
