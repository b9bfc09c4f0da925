"""Keeps our files off descriptors 0 to 2, where any library's print would write into them."""

import contextlib
import os


def fill_standard_descriptors() -> None:
    """Open /dev/null on each of the three that is closed, as under some daemons and schedulers."""
    with contextlib.suppress(OSError):  # If none is free, neither are those.
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(fd, True)
        os.close(fd)
