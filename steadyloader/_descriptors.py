"""Keeps our files off descriptors 0 to 2, where any library's print would write into them."""

import contextlib
import os


def fill_standard_descriptors() -> None:
    """Open /dev/null on stdin, stdout and stderr if they are closed, as under some daemons."""
    with contextlib.suppress(OSError):  # With no descriptor free, 0 to 2 are all in use.
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(fd, True)
        os.close(fd)
