"""The private APIs of other libraries, one module for each. More of numba's: `_kernels/jit.py`."""
