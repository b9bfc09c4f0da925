"""A `TensorFrame` as an entry of a saved graph's manifest, and back. pytorch-frame is optional."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from torch_frame import TensorFrame

Entry = dict[str, Any]


def describe_frame(frame: "TensorFrame", describe: Callable[[Tensor], Entry]) -> Entry:
    """Return a frame's manifest entry. `describe` returns the entry of a single tensor."""

    def part(column: Any) -> Entry:
        if isinstance(column, dict):
            return {"parts": {key: part(value) for key, value in column.items()}}
        if type(column).__name__ not in ("MultiEmbeddingTensor", "MultiNestedTensor"):
            return describe(column)
        tensors = {"values": describe(column.values), "offset": describe(column.offset)}
        return {"class": type(column).__name__, "shape": list(column.shape[:2]), **tensors}

    groups = [
        {"stype": stype.value, "names": frame.col_names_dict[stype], "data": part(column)}
        for stype, column in frame.feat_dict.items()
    ]
    return {"rows": len(frame), "groups": groups, "y": None if frame.y is None else part(frame.y)}


def read_frame(entry: Entry, read: Callable[[Entry], Tensor]) -> "TensorFrame":
    try:
        from torch_frame import TensorFrame, data, stype
    except ImportError as error:
        raise ImportError("this graph has a TensorFrame: pip install pytorch-frame") from error

    def part(given: Entry) -> Any:
        if "parts" in given:
            return {key: part(value) for key, value in given["parts"].items()}
        if "class" not in given:
            return read(given)
        is_ragged = given["class"] == "MultiNestedTensor"
        kind = data.MultiNestedTensor if is_ragged else data.MultiEmbeddingTensor
        return kind(*given["shape"], read(given["values"]), read(given["offset"]))

    groups = {stype(group["stype"]): group for group in entry["groups"]}
    return TensorFrame(
        {kind: part(group["data"]) for kind, group in groups.items()},
        {kind: group["names"] for kind, group in groups.items()},
        entry["y"] and part(entry["y"]),
        num_rows=None if groups else entry["rows"],
    )
