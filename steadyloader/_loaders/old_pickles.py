"""Keeps pickled loaders loadable. A pickle names the module of each class, and some have moved."""

import sys
from importlib import import_module

_MOVED = {
    "link_options": "_samplers.link_options",
    "order": "_engine.order",
    "sampler": "_samplers.neighbors",
    "schema": "_graph.schema",
    "seeds": "_samplers.seeds",
    "shard": "_engine.shard",
    "state": "_engine.state",
    "tally": "_engine.counters",
    "topology": "_graph.topology",
}


def add_old_module_names() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"steadyloader._loaders.{old}"] = import_module(f"steadyloader.{new}")
