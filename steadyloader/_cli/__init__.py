"""The commands. They start without torch, numba and numpy."""
