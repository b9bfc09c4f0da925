"""Other libraries' private APIs, one module for each. `_kernels/jit.py` uses more of numba's."""
