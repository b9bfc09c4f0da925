"""Carries `install()` over to the interpreters that this one starts.

Lightning's DDP and multiprocessing's spawn start the script again with plain `python`, and our
workers never run it. All that they inherit is the environment. So it gets a folder on `PYTHONPATH`
whose `sitecustomize` Python imports at startup.
"""

import os
import sys

# Its value is the environment's prefix. An interpreter of another environment is left alone.
VARIABLE = "STEADYLOADER_INSTALL"
_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def is_inherited() -> bool:
    return os.environ.get(VARIABLE) == sys.prefix


def install_in_children() -> None:
    os.environ[VARIABLE] = sys.prefix
    os.environ.update(variables_for_children())


def variables_for_children() -> dict[str, str]:
    """Our own processes ask at their start, since the script may have overwritten `PYTHONPATH`."""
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
