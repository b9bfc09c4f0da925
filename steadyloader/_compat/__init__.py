"""The private APIs of other libraries, one module for each. numba's are in `_sampling/jit.py`."""
