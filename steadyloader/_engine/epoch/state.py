"""Writes and reads a loader's `state_dict()`. docs/resuming.md describes the format.

It holds only what any JSON tool keeps intact: text, and numbers that a float64 holds exactly.
"""

import json
import math
import zlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import torch

from steadyloader._engine.epoch.progress import Progress, Stint
from steadyloader._engine.epoch.sampler_draws import GLOBAL, OWN, Draws, as_bytes
from steadyloader._errors import warn
from steadyloader._random.keys import derive

VERSION = 2
_COUNTS = "epoch", "iteration", "peeks", "rank", "done"
_OPTIONAL_NUMBERS = "sampler_epoch", "checksum", "first_checksum"
_KEYS = "key", "rank_seed"
_FIELDS = (
    "version",
    *_COUNTS,
    *_OPTIONAL_NUMBERS,
    *_KEYS,
    "iterations",
    "done_early",
    "draws",
    "setup",
)
# The graph's two hashes, which differ once the script has edited edges, times or weights
_GRAPHS = "graph", "graph_as_built"


def dump(progress: Progress, iterations: int, setup: dict[str, object]) -> dict[str, object]:
    """`iterations` is the loader's count of `iter()` calls."""
    draws = progress.draws
    if progress.world_size is not None:
        setup = {**setup, "num_replicas": progress.world_size}
    state = {
        "version": VERSION,
        **{name: getattr(progress, name) for name in (*_COUNTS, *_OPTIONAL_NUMBERS)},
        **{name: None if (n := getattr(progress, name)) is None else f"0x{n:x}" for name in _KEYS},
        "iterations": iterations,
        "done_early": sorted(progress.done_early),
        "draws": {"states": dict(draws.states), "steps": draws.steps, "private": draws.is_private},
        "setup": {name: json.dumps(value) for name, value in setup.items()},
    }
    if progress.earlier:
        state["earlier"] = [list(stint) for stint in progress.earlier]
    return {**state, "digest": _digest(state)}


def _digest(state: dict[str, object]) -> str:
    return f"0x{zlib.crc32(json.dumps(state, sort_keys=True).encode()):08x}"


def load(
    state: object, setup: dict[str, object], length: int | None, *, is_elastic: bool
) -> tuple[Progress, int]:
    """Return what `dump` was given. `length` is the number of batches, if all epochs agree."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"state must come from a loader's state_dict(), got {state!r:.200}")
    if state["version"] not in (1, VERSION):
        raise ValueError(
            f"state has version {state['version']!r}, but this release of steadyloader reads "
            f"versions up to {VERSION}; upgrade it"
        )
    fields = _verified(_from_version_1(state) if state["version"] == 1 else state)
    saved = {name: json.loads(text) for name, text in fields["setup"].items()}
    world_size = saved.get("num_replicas") if is_elastic else None
    if world_size not in (None, setup.get("num_replicas")):
        setup, length = {**setup, "num_replicas": world_size}, None
    _check_setup(saved, setup)
    limit, early = math.inf if length is None else length, fields["done_early"]
    if fields["done"] > limit or any(number >= limit for number in early):
        raise ValueError(
            f"state is damaged: its 'done' is {fields['done']} and its 'done_early' is "
            f"{early!r:.80}, but an epoch has {length} batches"
        )
    values = {name: fields[name] for name in (*_COUNTS, *_OPTIONAL_NUMBERS)}
    values |= {name: fields[name] and int(fields[name], 16) for name in _KEYS}
    draws = Draws(*(fields["draws"][name] for name in ("states", "steps", "private")))
    values["world_size"] = world_size
    values["earlier"] = tuple(Stint(*stint) for stint in fields.get("earlier", ()))
    return Progress(**values, done_early=set(early), draws=draws), fields["iterations"]


def _verified(state: Mapping[str, object]) -> dict[str, Any]:
    """Return the fields as plain dicts, lists and integers, whatever containers they came in."""
    try:
        names = (*_FIELDS, "earlier") if "earlier" in state else _FIELDS
        text = json.dumps({name: state.get(name) for name in names}, default=_plain_container)
        fields: dict[str, Any] = json.loads(text, parse_float=_whole_if_it_is)
        if _digest(fields) == state.get("digest"):
            return fields
    except (TypeError, ValueError):
        pass
    raise ValueError(
        "state is damaged: its fields do not match its 'digest', so one has been changed or lost "
        "since state_dict() returned it"
    )


def _plain_container(value: Any) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else list(value)


def _whole_if_it_is(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _check_setup(saved: dict[str, object], setup: dict[str, object]) -> None:
    """Raise if the settings differ. The graph may match either as edited or as first built."""
    setup = json.loads(json.dumps(setup))
    if {saved.get(name) for name in _GRAPHS} & {setup.get(name) for name in _GRAPHS} - {None}:
        setup.pop("graph")
    setup.pop("graph_as_built", None)
    if differences := [
        f"{name} was {saved.get(name)!r:.200} and is now {value!r:.200}"
        for name, value in setup.items()
        if saved.get(name) != value
    ]:
        raise ValueError(
            f"state is from a different loader: {'; '.join(differences)}. To go on all the same, "
            "leave the state out; in a Lightning checkpoint it is "
            "['loops']['fit_loop']['state_dict']['combined_loader']."
        )


_VERSION_1_FIELDS: dict[str, Any] = {
    "epoch": int,
    "key": int | None,
    "rank": int,
    "done": int,
    "done_early": list,
    "sampler_epoch": int | None,
    "sampler_generator": torch.Tensor | None,
    "checksum": int | None,
    "setup": Mapping,
}


def _from_version_1(old: Mapping[str, Any]) -> dict[str, object]:
    for name, kind in _VERSION_1_FIELDS.items():
        value = old.get(name, "missing")
        is_bad = name not in old or not isinstance(value, kind) or (kind is int and value < 0)
        if is_bad or (kind is list and not all(type(n) is int and n >= 0 for n in value)):
            raise ValueError(f"state is damaged: its {name!r} is {value!r:.80}")
    copied = {name: old[name] for name in ("rank", "done", "sampler_epoch", "checksum")}
    progress = Progress(old["epoch"], old["epoch"], done_early=set(old["done_early"]), **copied)
    if (key := old["key"]) is not None:
        progress.key = key = _unrounded(key, old["setup"].get("seed"), old["epoch"])
        # Version 1 seeded the global generators for a sampler. In a supervised DataLoader without
        # a seed, it did so after the first batch, which came from the trainer's generators.
        draws, first = progress.draws, old.get("global_generators")
        if first is not None or progress.is_touched:
            draws.is_private = True
            draws.add(0 if first is None else 2, dict.fromkeys(GLOBAL, derive(key, "order")))
        try:
            if first is not None:
                draws.add(0, as_bytes(first))
        except Exception as error:
            raise ValueError(
                f"state is damaged: its 'global_generators' is {first!r:.80}"
            ) from error
        if (own := old["sampler_generator"]) is not None:
            draws.add(0, {OWN: own.cpu().numpy().tobytes()})
    return dump(progress, old["epoch"], dict(old["setup"]))


def _unrounded(key: int, seed: object, epoch: int) -> int:
    """Version 1 stored the key as a number, which jq and JavaScript round."""
    if isinstance(seed, int):
        return derive(seed, epoch)
    if key > 2**53 and key in (int(float(key)), int(Decimal(repr(float(key))))):
        warn(
            "This state's key looks rounded, as by jq or JavaScript. If it passed through such a "
            "tool, the rest of this epoch has another shuffle: load the original state instead."
        )
    return key
