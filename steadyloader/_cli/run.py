"""`steadyloader run`: replaces this process with `python SCRIPT`.

In the new interpreter, PyG's loaders are swapped for SteadyLoader's when the script imports them.
So the arguments, `__main__`, `sys.path`, tracebacks, signals and exit status are Python's own, and
the script can still set the environment variables that torch reads at import.
"""

import os
import shutil
import sys
from typing import NoReturn

from steadyloader._cli.errors import CommandError
from steadyloader._compat.cpython import interpreter_flags
from steadyloader._startup import announce, install_in_children, is_inherited


def find_script(name: str) -> str:
    """Return `name`, or if no such file exists a Python script on the PATH, such as `torchrun`."""
    if os.path.exists(name) or (command := shutil.which(name)) is None:
        return name
    with open(command, "rb") as file:
        return command if b"python" in file.read(200) else name


def run_script(words: list[str], *, is_module: bool) -> NoReturn:
    words = words[words[0] == "--" :]
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise CommandError(
            "run cannot work under python -E, -I or -S; call steadyloader.install() in the script"
        )
    if not is_module:
        words = [find_script(words[0]), *words[1:]]
        os.stat(words[0])  # A missing script is reported before anything is announced.
    if not is_inherited():
        announce()
    install_in_children()
    command = [sys.executable, *interpreter_flags(), "-m" if is_module else "--", *words]
    os.execv(sys.executable, command)
