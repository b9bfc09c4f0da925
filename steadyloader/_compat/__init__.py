"""Every use of a private API of PyG or torch. numba's are in `_sampling/jit.py`."""
