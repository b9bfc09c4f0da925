"""Sets up state as scripts do, and writes what each transform gives in a worker and without."""

import importlib
import json
import os
import sys
import time
import warnings
from pathlib import Path

import features
import installed
import numpy as np
import toolkit.settings
import torch
from torch_geometric.data import Data

from steadyloader import SteadyLoader
from stress.faults import signal_pool
from tests.graphs import ring

features.MEAN = torch.tensor([99.0, 1.0])
features.VOCABULARY = {word: -word for word in range(50_000)}
features.COUNTS["a"] += 3
features.SCALE = np.float32(0.5)
features.SETTINGS.width = 7
features.Normalise.shift = 11
features.ONLY_FOUND_BY_NAME = 13
features.options()["depth"] = 4
features.section("drawn")["first"] = features.projection(2, scale=0.5)
features.CONTEXT.phase = "train"
toolkit.settings.LEVEL = 5
installed.cfg.factor, installed.Scale.offset = 20, 2
Data.patched = lambda self: "patched"
os.environ["DOOMED"] = "set"
print("before", file=features.LOG)


def started(_worker_id):
    with open("starts", "a") as file:
        file.write(".")


loader = SteadyLoader(ring(4), [1], batch_size=4, num_workers=1, worker_init_fn=started, seed=0)
results = {}


def compare(name, function):
    loader.transform = lambda batch: (function(batch), os.getpid())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state = loader.state_dict()
        ((value, pid),) = loader
    plain = SteadyLoader(ring(4), [1], batch_size=4, seed=0, transform=loader.transform)
    plain.load_state_dict(state)
    results[name] = {
        "value": value,
        "without workers": next(iter(plain))[0],
        "in a worker": pid != os.getpid(),
        "warnings": [str(warning.message) for warning in caught],
    }


compare("module state", features.Normalise())
compare("through the module", lambda batch: features.Normalise()(batch))
compare("all globals", lambda batch: vars(toolkit.settings)["LEVEL"])
compare("ornate", features.Ornate())
for function in [
    *(features.arguments, features.writes, features.queries, features.imports_inside),
    *(features.imports_for_the_first_time, features.dispatches, features.draws),
    *(features.uses_a_library, features.variables, features.remembers, features.looks_around),
]:
    compare(function.__name__, function)
os.umask(0o027)
os.environ["TZ"] = "XYZ-9"
time.tzset()
sys.setrecursionlimit(5000)
compare("process settings", features.process_settings)
del os.environ["DOOMED"]
os.environ["PHASE"] = "late"
torch.set_default_dtype(torch.float64)
compare("later variables", features.variables)
torch.set_default_dtype(torch.float32)

loader.transform = features.Normalise()
list(loader)
starts = Path("starts").read_text()
for features.STEPS in range(3):
    globals()[f"loss_{features.STEPS}"] = list(loader)
results["restarted by a counter"] = Path("starts").read_text() != starts

Path("toolkit/settings.py").write_text("LEVEL = 6\ndef relative(): return 'edited'")
signal_pool("kill_a_worker", loader.stats())
compare("edited file", features.imports_inside)
importlib.reload(toolkit.settings)
compare("reloaded", features.imports_inside)
results["restarts"] = loader.stats().restarts
print("after", file=features.LOG)
Path("results.json").write_text(json.dumps(results))
