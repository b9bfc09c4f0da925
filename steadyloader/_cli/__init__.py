"""The commands that read the watchdog log. They start without torch, numba and numpy."""
