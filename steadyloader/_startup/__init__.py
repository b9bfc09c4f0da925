"""Carries `install()` over to the Python interpreters that this process starts.

Lightning's DDP and multiprocessing's spawn start the script again with plain `python`, and our
workers never run the script. All that they inherit is the environment. So `PYTHONPATH` gets a
folder with a `sitecustomize` module, which Python imports at startup.
"""

import os
import sys

# Holds `sys.prefix`, so that an interpreter of another virtual environment is left alone.
VARIABLE = "STEADYLOADER_INSTALL"
_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def is_inherited() -> bool:
    return os.environ.get(VARIABLE) == sys.prefix


def install_in_children() -> None:
    os.environ[VARIABLE] = sys.prefix
    os.environ.update(variables_for_children())


def variables_for_children() -> dict[str, str]:
    """Return a new child's `PYTHONPATH`. The script may have overwritten ours since `install()`."""
    if not is_inherited():
        return {}
    entries = path.split(os.pathsep) if (path := os.environ.get("PYTHONPATH")) else []
    return {"PYTHONPATH": os.pathsep.join([_FOLDER, *(e for e in entries if e != _FOLDER)])}


def announce() -> None:
    if sys.stderr is not None:
        sys.stderr.write(  # In one piece, since several ranks may share the stream.
            "steadyloader: replaced PyG's NeighborLoader, LinkNeighborLoader, HGTLoader, "
            "NodeLoader, LinkLoader and NeighborSampler\n"
        )
        sys.stderr.flush()
