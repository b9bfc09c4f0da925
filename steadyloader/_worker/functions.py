"""Rebuilds pickled functions in a worker.

Unlike cloudpickle's copies, they share their module's globals and each other's closure variables,
so what `worker_init_fn` assigns is seen by the transform.
"""

import builtins
import functools
import itertools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from steadyloader._worker.mentions import Namespace

ATTRIBUTES = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")
KEYWORDS = "the keyword arguments follow"  # in the key of a cached result

Assignment = tuple[ModuleType | Namespace, str, object]


def _namespace(home: ModuleType | Namespace) -> Namespace:
    return home if isinstance(home, dict) else vars(home)


def new_function(
    code: CodeType, home: ModuleType | Namespace, closure: tuple[CellType, ...] | None
) -> FunctionType:
    _namespace(home).setdefault("__builtins__", vars(builtins))
    return FunctionType(code, _namespace(home), closure=closure)


def fill_function(function: FunctionType, state: tuple[Namespace, list[Assignment]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    assign(state[1])


def assign(assignments: list[Assignment]) -> None:
    for home, name, value in assignments:
        _namespace(home)[name] = value


def new_cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, state: tuple[object]) -> None:
    (cell.cell_contents,) = state


def cached(
    function: Callable[..., object], options: dict[str, Any], results: list[tuple[object, object]]
) -> object:
    """Rebuild an `lru_cache`. `results` is filled later with the trainer's keys and results."""
    known = functools.cache(lambda: dict(results))

    @functools.wraps(function)
    def look_up(*arguments: object, **keywords: object) -> object:
        key = (*arguments, KEYWORDS, *itertools.chain(*keywords.items())) if keywords else arguments
        if options["typed"]:
            key += tuple(map(type, (*arguments, *keywords.values())))
        return known()[key] if key in known() else function(*arguments, **keywords)

    return functools.lru_cache(**options)(look_up)
