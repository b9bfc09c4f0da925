"""For the tests' scripts. Collecting garbage takes a third of torch's import, and of its exit."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
