"""One pool for all tests of a module, since each template takes seconds to import torch."""

import pytest

from steadyloader import SteadyLoader
from steadyloader._engine.notices import Notices
from steadyloader._engine.runtime import Runtime
from tests.conftest import leaving_nothing
from tests.graphs import ring


@pytest.fixture(scope="module", autouse=True)
def nothing_left_behind(tmp_path_factory):
    """Importing this puts off the check for leftovers until the module's end."""
    with leaving_nothing(tmp_path_factory):
        yield


@pytest.fixture(scope="module")
def warm_runtime(nothing_left_behind):
    loader = SteadyLoader(ring(), [1], transform=lambda batch: batch, num_workers=2)
    next(iter(loader))
    yield loader._runtime
    loader.close()


@pytest.fixture
def pooled(warm_runtime):
    """Makes a loader with 2 workers, or as many as it is given. All share their counts."""

    def make(*arguments, kind=SteadyLoader, **options):
        loader = kind(*arguments, **{"num_workers": 2, **options})
        if loader.num_workers:
            runtime = loader.__dict__["_maybe_runtime"] = Runtime()
            runtime._keeper, runtime.monitor = warm_runtime._keeper, warm_runtime.monitor
            runtime.notices = Notices(runtime.monitor)
            runtime.counters = warm_runtime.counters
        return loader

    return make
