"""save_graph and open_graph: a graph on disk that all processes of a machine share."""

import contextlib
import functools
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.typing import TensorFrame

from steadyloader._compat.pyg import key_of
from steadyloader._graph import opened
from steadyloader._graph.frames import Entry, describe_frame, read_frame
from steadyloader._graph.schema import TypeKey, name_of, read_schema
from steadyloader._graph.topology import TableOptions, advice_on_size, read_graph
from steadyloader._log.progress import progress
from steadyloader._memory.drafts import is_free, turn_to_write
from steadyloader._memory.folder import PIECE, Advance, Draft, Folder
from steadyloader._memory.limits import check_fits
from steadyloader._memory.tensors import bytes_of

AnyPath = str | os.PathLike[str]


def save_graph(
    data: Data | HeteroData,
    path: AnyPath,
    *,
    time_attr: str | None = None,
    weight_attr: str | None = None,
    sample_direction: str = "forward",
) -> None:
    """Write a `Data` or `HeteroData`, with its sorted edges, to a new folder for `open_graph`.

    The folder appears whole or not at all. One that exists is never overwritten.

    Args:
        time_attr: the `time_attr` that your loaders will use. The edges are then saved sorted by
            time; otherwise each process builds its own time-sorted table.
        weight_attr: the `weight_attr` that your loaders will use. The table for weighted sampling
            is then saved too; otherwise each process builds its own.
        sample_direction: the same, for the loaders' `sample_direction`.
    """
    with new_folder(path) as draft:
        write_graph(data, draft, TableOptions(time_attr, weight_attr, sample_direction))


def open_graph(
    path: AnyPath,
    *,
    build: Callable[[], Data | HeteroData] | None = None,
    time_attr: str | None = None,
    weight_attr: str | None = None,
    sample_direction: str = "forward",
) -> Any:
    """Map a folder from `save_graph`, and return its `Data` or `HeteroData`.

    Nothing is read until it is used, and edits change only this process's copy.

    Args:
        build: returns the graph, if the folder does not exist yet. One process calls it and saves
            the result while the others wait; if that one dies, the next takes over.
        time_attr: as in `save_graph`, for saving the graph that `build` returns.
        weight_attr: as in `save_graph`, for saving the graph that `build` returns.
        sample_direction: the same, for the loaders' `sample_direction`.
    """
    folder, options = _resolved(path), TableOptions(time_attr, weight_attr, sample_direction)
    if build is None and options != TableOptions():
        raise ValueError(
            "sample_direction, time_attr and weight_attr are for saving, so they need build="
        )
    if build is not None and not callable(build):
        raise TypeError(
            f"build must be a function that returns a graph, got {type(build).__name__}"
        )
    if build is not None and is_free(folder):
        with turn_to_write(folder):
            data = build() if is_free(folder) else None
            if is_free(folder):  # `build` may have called `save_graph` itself.
                # Where file locks do not work, another process may have saved the graph first.
                with contextlib.suppress(FileExistsError), Draft(folder) as draft:
                    write_graph(data, draft, options)
    return _read(Folder(folder))


def _resolved(path: AnyPath) -> Path:
    return Path(path).expanduser().resolve()


@contextlib.contextmanager
def new_folder(path: AnyPath) -> Iterator[Draft]:
    with turn_to_write(folder := _resolved(path)):
        if not is_free(folder):
            raise FileExistsError(f"{str(folder)!r} exists; delete it, or save under another name")
        with Draft(folder) as draft:
            yield draft


def write_graph(
    data: object, draft: Draft, options: TableOptions, placed: Mapping[int, str] | None = None
) -> None:
    """Write and publish. `placed` names the draft's files for the values it has, by `id()`."""
    if not isinstance(data, Data | HeteroData):
        raise TypeError(f"only a Data or a HeteroData can be saved, got {type(data).__name__}")
    arrays: dict[str, Tensor | np.ndarray] = {}  # those that are still to be written

    def file_of(kind: TypeKey, name: str, value: Tensor | np.ndarray) -> str:
        if placed and id(value) in placed:
            return placed[id(value)]
        arrays[file := file_name(len(arrays), kind, name)] = value
        return file

    stores: list[Entry] = [
        {
            "type": key_of(store),
            "attributes": [
                _entry(key_of(store), n, v, file_of) for n, v in _plain_items(data, store)
            ],
        }
        for store in data.stores
    ]
    schema = read_schema(data)
    builder = read_graph(data, schema, options)[0]
    advice, table_bytes = advice_on_size(builder, schema), sum(s.size for s in builder.unhashed)
    total = table_bytes + sum(math.prod(a.shape) * a.itemsize for a in arrays.values())
    check_fits(builder.cursor_bytes, "sorting the edges", advice, mapped=table_bytes)
    draft.check_room(total + builder.spare_bytes, advice)
    with progress("saving the graph", total) as advance:
        for name, array in arrays.items():
            draft.write(name, _numpy_dtype(array), tuple(array.shape), _pieces(array, advance))
        builder.build(
            lambda spec: draft.allocate(f"{spec.name}.npy", spec.dtype, spec.shape),
            advance,
            spare_on_disk=draft.spare,
        )
        tables = {spec.name: f"{spec.name}.npy" for spec in builder.specs}
        hetero = isinstance(data, HeteroData)
        # A graph without TensorFrames is saved as format version 1, which every release can open.
        has_frames = any("frame" in entry for store in stores for entry in store["attributes"])
        content = {"heterogeneous": hetero, "stores": stores, "tables": tables}
        draft.publish(2 if has_frames else 1, content)


def _plain_items(data: Data | HeteroData, store: BaseStorage) -> Iterator[tuple[str, object]]:
    """Yield the attributes that a plain `Data` or `HeteroData` needs to give the same batches."""
    plain = HeteroData() if isinstance(data, HeteroData) else Data()
    twin = plain.stores[0] if key_of(store) is None else plain[key_of(store)]
    for name, value in store.items():
        twin[name] = value = value.as_tensor() if isinstance(value, EdgeIndex) else value
        if isinstance(value, Tensor | np.ndarray) and value.ndim:
            dims = {
                graph.__cat_dim__(name, value, s) % value.ndim
                for graph, s in ((data, store), (plain, twin))
            }
            if len(dims) > 1:
                raise TypeError(
                    f"{name!r} of {name_of(key_of(store))} cannot be saved: "
                    f"{type(data).__name__} has its own __cat_dim__ for it, which an opened graph "
                    "would lack. Transpose it."
                )
        yield name, value
    if isinstance(key_of(store), str) or isinstance(data, Data):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyG warns if it has to count from the edges.
            known, inferred = (store if key_of(store) else data).num_nodes, twin.num_nodes
        if known != inferred:
            yield "num_nodes", known


def file_name(number: int, kind: TypeKey, name: str) -> str:
    label = ".".join([*([kind] if isinstance(kind, str) else kind or ()), name])
    return f"{number:03}-{re.sub(r'[^A-Za-z0-9_.]', '_', label)[:100]}.npy"


def _entry(
    kind: TypeKey, name: str, value: Any, file_of: Callable[[TypeKey, str, Any], str]
) -> Entry:
    """Describe an attribute for the manifest."""
    if type(value) is TensorFrame:
        frame = describe_frame(value, lambda tensor: _entry(kind, name, tensor, file_of))
        return {"name": name, "frame": frame}
    if isinstance(value, Tensor):
        dense = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
    else:
        dense = type(value) in (np.ndarray, np.memmap) and value.dtype.kind not in "OVT"
    if dense:
        dtype = str(value.dtype).removeprefix("torch.") if isinstance(value, Tensor) else None
        return {"name": name, "file": file_of(kind, name, value), "tensor": dtype}
    plain = value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufU" else value
    try:
        faithful = json.loads(json.dumps(plain, allow_nan=False)) == plain
    except (TypeError, ValueError):
        faithful = False
    if not faithful:
        what = f"{value.layout} tensor" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(
            f"{name!r} of {name_of(kind)} cannot be saved: it is a {what}, and a saved graph holds "
            "dense tensors, arrays, TensorFrames, and values that JSON keeps as they are. Convert "
            "or delete it."
        )
    return {"name": name, "value": plain}


def _numpy_dtype(array: Tensor | np.ndarray) -> np.dtype[np.generic]:
    """A type that NumPy lacks, such as bfloat16, is stored as unsigned integers of its size."""
    if isinstance(array, np.ndarray):
        return array.dtype
    try:
        return torch.empty(0, dtype=array.dtype, device="cpu").numpy().dtype
    except TypeError:
        return np.dtype(f"u{array.itemsize}")


def _pieces(array: Tensor | np.ndarray, advance: Advance) -> Iterator[np.ndarray]:
    """Yield an array's bytes in order, copying at most `PIECE` of them at a time."""
    size = math.prod(array.shape) * array.itemsize
    if size <= PIECE or not array.ndim:
        on_cpu = array.cpu() if isinstance(array, Tensor) else None
        yield np.ascontiguousarray(array) if on_cpu is None else bytes_of(on_cpu)
        advance(size)
    elif (rows := PIECE * len(array) // size) > 1:
        for start in range(0, len(array), rows):
            yield from _pieces(array[start : start + rows], advance)
    else:
        for row in range(len(array)):
            yield from _pieces(array[row, ...], advance)


def _read(folder: Folder) -> Data | HeteroData:
    manifest = folder.manifest
    data = HeteroData() if manifest["heterogeneous"] else Data()
    edges = []

    def read(attribute: Entry) -> Any:
        if "frame" in attribute:
            return read_frame(attribute["frame"], read)
        if "file" not in attribute:
            return attribute["value"]
        array = folder.array(attribute["file"], to_verify=attribute["name"] == "edge_index")
        if attribute["name"] == "edge_index":
            edges.append(array)
        if attribute["tensor"] is None:
            return array
        if array.dtype.kind == "u":  # Before 2.3, torch takes no unsigned type but bytes.
            array = array.view(f"i{array.itemsize}")
        return torch.from_numpy(array).view(getattr(torch, attribute["tensor"]))

    for entry in manifest["stores"]:
        kind = entry["type"]
        store = data.stores[0]
        if kind is not None:
            store = (
                data.get_node_store(kind) if isinstance(kind, str) else data.get_edge_store(*kind)
            )
        for attribute in entry["attributes"]:
            store[attribute["name"]] = read(attribute)
    table = functools.partial(folder.array, to_verify=True, is_constant=True)
    opened.remember(folder, edges, {name: table(file) for name, file in manifest["tables"].items()})
    folder.spare_readahead()
    return data
