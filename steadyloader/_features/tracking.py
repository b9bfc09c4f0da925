"""A batch that notes which of its values a transform reads, and may lack its features."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch_geometric.data import Data, HeteroData

from steadyloader._compat.pyg import Fields, build, layout_of, mappings_of, replace_mappings

# By the number of each store that was touched: its items. None stands for a value left unread.
Patch = dict[int, dict[str, object]]
WITHHELD = "a feature that stays in the trainer"


class FeatureNeeded(BaseException):
    """Ends the transform. It is no `Exception`, so that user code is unlikely to catch it."""


class _Cell:
    """A value of the batch as it was built. Copies of the batch share it."""

    __slots__ = "is_read", "value"

    def __init__(self, value: object) -> None:
        self.value, self.is_read = value, False

    def read(self) -> object:
        if not self.is_read and isinstance(self.value, Tensor | list):
            self.value = self.own_copy()
        self.is_read = True
        if self.value is WITHHELD:
            raise FeatureNeeded("the transform has kept a batch that was built without features")
        return self.value

    def own_copy(self) -> object:
        return self.value


class _SampleCell(_Cell):
    """The trainer gathers by the sample afterwards, so an edit in place must not reach that."""

    __slots__ = ()

    def own_copy(self) -> object:
        return self.value.clone() if isinstance(self.value, Tensor) else copy.copy(self.value)


class _Mapping(dict[str, Any]):
    """A store's dict, with cells for values. Every way to a value leads through `_open`."""

    def __getitem__(self, key: str) -> Any:
        return _open(dict.__getitem__(self, key))

    def __iter__(self) -> Iterator[str]:  # Without it, `dict(self)` would copy the cells.
        return dict.__iter__(self)

    def __copy__(self) -> "_Mapping":
        twin = _Mapping(dict.items(self))
        twin.kin = self.kin
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def get(self, key: str, default: Any = None) -> Any:
        return _open(dict.get(self, key, default))

    def copy(self) -> dict[str, Any]:
        return {key: _open(value) for key, value in dict.items(self)}

    kin: "Kin"


def _opening_all(name: str) -> Any:
    def method(self: _Mapping, *arguments: object) -> object:
        dict.update(self, self.copy())
        return getattr(dict, name)(self, *arguments)

    return method


for _name in ("items", "values", "pop", "popitem", "setdefault"):
    setattr(_Mapping, _name, _opening_all(_name))
for _name in ("eq", "ne", "or", "ror", "repr"):
    setattr(_Mapping, f"__{_name}__", _opening_all(f"__{_name}__"))


def _open(value: object) -> object:
    return value.read() if isinstance(value, _Cell) else value


class Kin:
    """Lives for as long as any of a batch's mappings does."""


class TrackedBatch:
    """`features` names, by type, the attributes that are gathered."""

    _previous: "weakref.ref[Kin] | None" = None  # in this worker

    def __init__(self, skeleton: Data | HeteroData, fields: Fields, features: Fields) -> None:
        self.batch = build(skeleton, fields)
        self._layout = layout_of(self.batch)
        self.kin = kin = Kin()
        # The last batch has been answered by now, so only user code can still hold it.
        previous, TrackedBatch._previous = TrackedBatch._previous, weakref.ref(kin)
        self.kept_the_last = None if previous is None else previous() is not None
        cells: dict[int, _Cell] = {}  # One value under two names stays one.
        self._features = []
        for kind, values in fields.items():
            for name, value in values.items():
                is_feature = name in features.get(kind, ())
                cell = cells.setdefault(id(value), (_Cell if is_feature else _SampleCell)(value))
                if is_feature and value is not None:
                    self._features.append(cell)
        self._built = [
            {name: cells.get(id(value)) or _Cell(value) for name, value in mapping.items()}
            for mapping in mappings_of(self.batch)
        ]
        mappings = list(map(_Mapping, self._built))
        for mapping in mappings:
            mapping.kin = kin
        replace_mappings(self.batch, mappings)

    def patch_for(self, result: object) -> Patch | None:
        """Return what the transform did, if that can be told without the features."""
        if any(cell.is_read for cell in self._features) or type(result) is not type(self.batch):
            return None
        if layout_of(result) != self._layout:
            return None
        patch = {}
        for number, (now, built) in enumerate(zip(mappings_of(result), self._built, strict=True)):
            items = list(dict.items(now))
            if any(isinstance(v, _Cell) and built.get(name) is not v for name, v in items):
                return None  # It has moved a store's dict to another.
            values = {
                n: None if isinstance(v, _Cell) and not v.is_read else _open(v) for n, v in items
            }
            if list(values) != list(built) or any(v is not None for v in values.values()):
                patch[number] = values
        return patch


def apply(patch: Patch, batch: Data | HeteroData) -> None:
    mappings = mappings_of(batch) if patch else []
    for number, values in patch.items():
        mapping = mappings[number]
        patched = {name: mapping[name] if v is None else v for name, v in values.items()}
        mapping.clear()
        mapping.update(patched)
