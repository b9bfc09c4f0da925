"""Pickles user code together with the state that the script has set up for it.

Functions and classes of the user's own modules go by value, with exactly the globals that they
mention. Libraries go by name.
"""

import contextlib
import enum
import functools
import importlib
import io
import itertools
import logging
import random
import sys
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadyloader._compat.cloudpickle import reduce_class
from steadyloader._compat.cpython import cached_results
from steadyloader._errors import raise_if_interrupt
from steadyloader._memory.parcel import Parcel, pack
from steadyloader._memory.reachable import names_in
from steadyloader._memory.snapshots import Snapshots
from steadyloader._origins import is_own
from steadyloader._worker import functions, libraries, modules, resources, shared_arrays
from steadyloader._worker.changes import Changes
from steadyloader._worker.codec import TensorPickler
from steadyloader._worker.mentions import Namespace, mentions
from steadyloader._worker.modules import Global
from steadyloader._worker.randomness import GLOBAL_GENERATORS, global_generator
from steadyloader._worker.resources import Reduced

_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
_LRU_CACHE = type(functools.cache(int))


@dataclass
class Findings:
    """What pickling has met."""

    known: list[object]  # The objects that both sides then have, for `Codec`.
    globals: dict[Global, object] = field(default_factory=dict)
    resources: dict[int, object] = field(default_factory=dict)  # that belong to a module, by id
    generator: str | None = None  # the type of a random generator of the user's own
    changes: Changes = field(default_factory=Changes)


def pack_code(
    code: object,
    constants: Collection[object],
    asked: Collection[Global],
    snapshots: Snapshots,
    stand_in: Callable[[object], object] | None = None,
) -> tuple[Parcel, Findings]:
    """Pack a tuple that starts with `code` and ends with `Findings.known`.

    `asked` are globals that workers have asked for. Any other that cannot be pickled is left out,
    since it may belong to a method that no worker calls.
    """

    def attempt(findings: Findings, left_out: set[Global]) -> tuple[Parcel, Findings]:
        pickler = functools.partial(kind, findings, asked, left_out, snapshots)
        whole = code, tuple(constants), _Afterwards(), findings.known
        return pack(whole, snapshots.put, pickler), findings

    kind: Any = _CodePickler
    if stand_in is not None:  # Unlike `reducer_override`, this hook is also asked about lists.
        kind = type("_StandInPickler", (kind,), {"persistent_id": lambda _, v: stand_in(v)})
    left_out: set[Global] = set()
    while True:
        findings = Findings(list(constants))
        try:
            return attempt(findings, left_out)
        except Exception as error:
            raise_if_interrupt(error)
            optional = (item for item in findings.globals.items() if item[0] not in asked)
            culprits = {
                name for name, value in optional if not _can_pickle(value, findings, snapshots)
            }
            if isinstance(error, MemoryError) or not culprits:
                raise
            left_out |= culprits


def _can_pickle(value: object, findings: Findings, snapshots: Snapshots) -> bool:
    """Try a value alone, without the globals of its functions."""
    scratch = Findings([], resources=findings.resources)
    try:
        options = {"protocol": 5, "buffer_callback": lambda _: False}
        _CodePickler(scratch, (), None, snapshots, io.BytesIO(), **options).dump(value)
    except Exception as error:
        raise_if_interrupt(error)
        return False
    return True


class _Afterwards:
    """Stands for the calls that were put off while the objects before it were pickled."""


@dataclass
class _Call:
    """Made by the worker as it unpickles this."""

    function: Any
    arguments: tuple[object, ...]

    def __reduce__(self) -> Reduced:
        return self.function, self.arguments


class _CodePickler(TensorPickler):
    """With None for `left_out`, all globals are."""

    def __init__(
        self,
        findings: Findings,
        asked: Collection[Global],
        left_out: set[Global] | None,
        snapshots: Snapshots,
        file: io.BytesIO,
        **options: Any,
    ) -> None:
        super().__init__(file, **options)
        self._findings, self._left_out, self._snapshots = findings, left_out, snapshots
        self._libraries = libraries.LibraryState()
        self._namespaces: dict[int, Namespace] = {}
        self._afterwards: list[object] = []
        self._lists_subclasses = False
        wanted = [(vars(sys.modules[m]), name) for m, name in sorted(asked) if is_own(m)]
        self._put_off(functions.assign, self._assignments([w for w in wanted if w[1] in w[0]]))

    def reducer_override(self, value: Any) -> Any:
        kind, findings = type(value), self._findings
        if kind is _Afterwards:
            if self._lists_subclasses:
                self._afterwards += self._subclasses_not_sent()
            calls, self._afterwards = self._afterwards, []
            return (len, ([calls, _Afterwards()],)) if calls else (int, ())
        if kind is FunctionType:
            return self._reduce_function(value)
        if kind is CellType:
            return _reduce_cell(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if issubclass(kind, ModuleType) and libraries.module_of(vars(value)):
            return self._reduce_module(value)
        if kind is _LRU_CACHE and is_own(value.__module__):
            return self._reduce_cache(value)
        if kind is weakref.WeakKeyDictionary:  # `functools.singledispatch` has one as its cache.
            return kind, (), None, None, iter(list(value.items()))
        if issubclass(kind, logging.Logger):
            return resources.reduce_logger(value, self._snapshots)
        if id(value) in findings.resources:
            return resources.reduce_resource(value, self._snapshots) or NotImplemented
        if issubclass(kind, _GENERATORS):
            if value in GLOBAL_GENERATORS:  # As in `from random import shuffle`.
                return global_generator, (GLOBAL_GENERATORS.index(value),)
            findings.generator = kind.__name__
        elif issubclass(kind, Tensor):
            if value.requires_grad:  # In a result it stands for the trainer's, which learns.
                findings.known.append(value)
            if shared := shared_arrays.reduce_tensor(value, self._snapshots):
                return shared
            findings.changes.watch_tensor(value)
        elif issubclass(kind, np.ndarray):
            if shared := shared_arrays.reduce_array(value, self._snapshots):
                return shared
            findings.changes.watch_array(value)
        elif "__dict__" in dir(kind) and not kind.__module__.startswith("steadyloader"):
            findings.changes.watch_attributes(kind.__name__, vars(value), is_own(kind.__module__))
        return super().reducer_override(value)

    def _put_off(self, function: object, *arguments: object) -> None:
        self._afterwards.append(_Call(function, arguments))

    def _subclasses_not_sent(self) -> list[type]:
        sent = {id(value): value for value in self._findings.known}
        bases = (v for v in sent.values() if isinstance(v, type) and is_own(v.__module__))
        found: list[type] = [*itertools.chain(*map(type.__subclasses__, bases))]
        return [cls for cls in found if id(cls) not in sent and is_own(cls.__module__)]

    def _reduce_module(self, module: ModuleType) -> Reduced:
        name = module.__name__
        if module is logging:  # `logging.info` goes to the root logger.
            self._afterwards.append(logging.root)
        if not is_own(name):
            return importlib.import_module, (name,)
        return modules.own_module, (name, any(g.module == name for g in self._left_out or ()))

    def _reduce_function(self, function: FunctionType) -> Any:
        if not is_own(function.__module__) and _is_importable(function):
            self._search_library(function)
            return NotImplemented
        self._findings.known.append(function)
        self._lists_subclasses |= "__subclasses__" in names_in(function.__code__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # The cell is empty.
                self._findings.changes.watch_cell(cell, name)
        attributes = {n: getattr(function, n) for n in functions.ATTRIBUTES if "annot" not in n}
        state = attributes, self._assignments(list(mentions(function)))
        arguments = function.__code__, self._home(function.__globals__), function.__closure__
        return functions.new_function, arguments, state, None, None, functions.fill_function

    def _home(self, namespace: Namespace) -> ModuleType | Namespace:
        """Code from `exec` or `runpy` has globals that are no module's, so it gets a new dict."""
        basics: Namespace = {n: namespace[n] for n in ("__name__", "__package__") if n in namespace}
        return libraries.module_of(namespace) or self._namespaces.setdefault(id(namespace), basics)

    def _assignments(self, places: list[tuple[Namespace, str]]) -> list[functions.Assignment]:
        """Return what to set in the user's own modules. A library's attributes are put off."""
        findings, assignments = self._findings, []
        for namespace, name in places if self._left_out is not None else ():
            home, value = self._home(namespace), namespace[name]
            where = Global(str(namespace.get("__name__")), name)
            if isinstance(home, ModuleType) and not is_own(where.module):
                self._mention_in_library(home, name)
            elif where not in (self._left_out or ()):
                assignments.append((home, name, value))
                findings.changes.watch_item(namespace, name, name)
                if isinstance(home, ModuleType):
                    findings.globals[where] = value
                    self._note_resources(value, where.module)
        return assignments

    def _note_resources(self, value: object, module: str) -> None:
        """A module's are set up once in any process that imports it. The script's own are not."""
        if module != "__main__" and not isinstance(value, ModuleType):
            self._findings.resources.update((id(r), r) for r in resources.resources_in(value))

    def _mention_in_library(self, module: ModuleType, name: str) -> None:
        value = vars(module)[name]
        if isinstance(value, ModuleType):
            if value.__name__ == f"{module.__name__}.{name}":  # Its package may not import it.
                self._afterwards.append(value)
        elif isinstance(value, FunctionType | type) and not is_own(value.__module__):
            self._search_library(value)
        for owner, attribute in self._libraries.at(module, name):
            self._send_attribute(owner, attribute)

    def _search_library(self, start: FunctionType | type) -> None:
        for owner, name in (
            self._libraries.reached_from(start) if self._left_out is not None else ()
        ):
            self._send_attribute(owner, name)

    def _send_attribute(self, owner: libraries.Owner, name: str) -> None:
        value = vars(owner)[name]
        target = owner if isinstance(owner, type) else owner.__name__
        reachable = isinstance(target, str) or _is_importable(target)
        if reachable and (fingerprint := libraries.fingerprint(value)) is not None:
            self._put_off(libraries.take_over, target, name, fingerprint, value)

    def _reduce_class(self, cls: type) -> Any:
        if not is_own(cls.__module__) and "<locals>" not in cls.__qualname__:
            self._search_library(cls)
            return super().reducer_override(cls)
        self._findings.known.append(cls)
        self._findings.changes.watch_attributes(cls.__name__, vars(cls), private=True)
        self._note_resources(cls, cls.__module__)
        reduced, attributes = reduce_class(cls)
        attributes.pop("__slotnames__", None)  # pickle's own cache, which comes and goes
        # Subclasses are rebuilt empty, and what these hooks did for them is pickled already.
        for hook in ("__new__", "__init__") if issubclass(cls, type) else ("__init_subclass__",):
            if hook in attributes:
                self._put_off(setattr, cls, hook, attributes.pop(hook))
        for member in cls if issubclass(cls, enum.Enum) else ():  # cloudpickle drops these.
            for name in sorted(n for n in vars(member) if not n.endswith("_")):
                self._put_off(setattr, member, name, vars(member)[name])
        return reduced

    def _reduce_cache(self, cache: Any) -> Reduced:
        """A cached result may be random, or a singleton that the script has edited."""
        results: list[tuple[object, object]] = []
        found = cached_results(cache, functions.KEYWORDS)
        if self._left_out is not None and _can_pickle(found, self._findings, self._snapshots):
            self._put_off(list.extend, results, found)
        return functions.cached, (cache.__wrapped__, cache.cache_parameters(), results)


def _reduce_cell(cell: CellType) -> Reduced:
    try:
        return functions.new_cell, (), (cell.cell_contents,), None, None, functions.fill_cell
    except ValueError:  # The cell is empty.
        return functions.new_cell, ()


def _is_importable(value: FunctionType | type) -> bool:
    found: object = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value
