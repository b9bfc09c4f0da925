"""One attribute of the user's graph, and how a batch's rows of it are selected."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from torch_geometric.typing import SparseTensor, TensorFrame

from steadyloader._compat.torch import stored_entries, version_of
from steadyloader._compat.torch_versions import may_map_a_file
from steadyloader._features.file_columns import Strided
from steadyloader._features.frames import Ragged
from steadyloader._memory.hugepages import Collapser
from steadyloader._memory.tensors import is_plain, over


class Dense(NamedTuple):
    """An attribute that the gather kernel can copy from: on the CPU, with each row contiguous."""

    value: Tensor | np.ndarray  # the script's own object
    address: Callable[[], int]  # Asked each time, since `share_memory_()` moves a tensor.
    num_rows: int
    stride: int
    row_bytes: int
    row_shape: tuple[int, ...]
    dtype: torch.dtype
    pages: Collapser


class OnDisk(NamedTuple):
    """An attribute that may be a view of a file, and how its rows' bytes become a batch's value."""

    rows: Strided
    dtype: "torch.dtype | np.dtype[np.generic]"
    dim: int

    @classmethod
    def of(cls, value: object, dim: int) -> "OnDisk | None":
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            array, dtype = np.asarray(value), value.dtype
        elif _is_ordinary(value) and may_map_a_file(value):
            as_bytes = value.detach().unsqueeze(-1).view(torch.uint8).numpy()
            array, dtype = as_bytes.view((np.void, value.itemsize))[..., 0], value.dtype
        else:
            return None
        return cls(Strided.of(np.moveaxis(array, dim, 0)), dtype, dim) if array.nbytes else None

    def value(self, read: np.ndarray, count: int) -> Tensor | np.ndarray:
        shape = count, *self.rows.shape[1:]
        if isinstance(self.dtype, torch.dtype):
            return over(read, shape, self.dtype).movedim(0, self.dim).contiguous()
        return _as_attribute(np.moveaxis(read.view(self.dtype).reshape(shape), 0, self.dim))

    def reordered(self, value: Tensor | np.ndarray, positions: Tensor) -> Tensor | np.ndarray:
        return selector(value, self.dim)(positions)


def _is_ordinary(value: object) -> TypeGuard[Tensor]:
    if not (isinstance(value, Tensor) and type(value) in (Tensor, torch.nn.Parameter)):
        return False
    return is_plain(value) and not (value.is_conj() or value.is_neg())


def _as_attribute(rows: np.ndarray) -> Tensor | np.ndarray:
    """As in PyG, an array becomes a tensor if torch has its type."""
    native = rows.dtype.newbyteorder("=") if rows.dtype.byteorder in "<>" else rows.dtype
    rows = np.ascontiguousarray(rows, native)
    return rows if _torch_dtype(native) is None else torch.from_numpy(rows)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, SparseTensor):
        yield from tensors_in(value.storage.value())
    elif isinstance(value, TensorFrame):
        for column in *value.feat_dict.values(), value.y:
            for part in column.values() if isinstance(column, dict) else [column]:
                yield from tensors_in(part if isinstance(part, Tensor | None) else part.values)


def bytes_per_row(value: Any, dim: int) -> float:
    """Return the average size of a row. A sparse entry is taken to have two int64 indices."""
    if isinstance(value, list | tuple):
        return 8
    if isinstance(value, Ragged):
        return value.rows.row_bytes
    if isinstance(value, np.ndarray):
        return value.nbytes / max(value.shape[dim], 1)
    size = sum(
        t.nbytes
        if t.layout == torch.strided
        else _coalesced(t).values().numel() * (t.itemsize + 16)
        for t in tensors_in(value)
    )
    return size / max(value.size(dim) if isinstance(value, Tensor) else len(value), 1)


def as_dense(value: object, dim: int) -> Dense | None:
    if isinstance(value, np.ndarray):
        dtype = _torch_dtype(value.dtype)
        if dtype is None or dim % value.ndim or not value[:1].flags.c_contiguous:
            return None
        start = value.ctypes.data
        address, stride = (lambda: start), value.strides[0]
    elif _is_ordinary(value):
        if dim % value.ndim or not value[:1].is_contiguous():
            return None
        # The detached view keeps the memory alive, also after `value.data = ...`.
        address, stride, dtype = (
            value.detach().data_ptr,
            value.stride(0) * value.itemsize,
            value.dtype,
        )
    else:
        return None
    shape = tuple(value.shape[1:])
    row_bytes, pages = math.prod(shape) * dtype.itemsize, Collapser(len(value) * stride)
    return Dense(value, address, len(value), stride, row_bytes, shape, dtype, pages)


def _torch_dtype(dtype: np.dtype[np.generic]) -> torch.dtype | None:
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except (TypeError, ValueError):
        return None


def needs_calling_thread(value: object) -> bool:
    """Whether a value is on a GPU or requires gradients, and so must be read at `next()`."""
    if isinstance(value, Tensor):
        return value.requires_grad or not value.is_cpu
    if isinstance(value, SparseTensor):
        return bool(value.requires_grad() or value.device().type != "cpu")
    if isinstance(value, TensorFrame):
        return any(map(needs_calling_thread, tensors_in(value)))
    return False


def selector(value: Any, dim: int) -> Callable[[Tensor], Any]:
    """Return a function from an int64 index to those rows, for any kind of attribute."""
    if isinstance(value, list | tuple):
        kind = tuple if isinstance(value, tuple) else list
        return lambda index: kind(map(value.__getitem__, index.tolist()))
    if isinstance(value, np.ndarray):
        # Unlike np.take, indexing does not first copy an array that is not contiguous.
        before: Any = (slice(None),) * (dim % value.ndim)
        return lambda index: _as_attribute(np.asarray(value[(*before, index.numpy())]))
    if isinstance(value, TensorFrame):
        return lambda index: value[index.to(value.device)]
    if value.layout in (torch.strided, torch.sparse_coo):
        return lambda index: torch.index_select(value, dim, index.to(value.device))
    rows = selector(_coalesced(value), dim)  # Compressed layouts have no index_select.
    return lambda index: rows(index).to_sparse(layout=value.layout)


_conversions = WeakTensorKeyDictionary()


def _coalesced(matrix: Tensor) -> Tensor:
    """Convert to COO, with a cache: `collate_fn` reads the graph anew for each batch."""
    if matrix.is_sparse and matrix.is_coalesced():
        return matrix
    version, converted = _conversions.get(matrix, (None, None))
    if converted is None or version != version_of(matrix) or matrix.requires_grad:
        converted = matrix.to_sparse_coo().coalesce()
        if not matrix.requires_grad:
            _conversions[matrix] = version_of(matrix), converted
    return converted


class EdgeOrder(NamedTuple):
    positions: Tensor  # For each entry of the batch's matrix, which sampled edge it is.
    repeats: Tensor | None = None  # How often that edge was drawn, if the repeats are left out.


def storage_order(
    edge_index: Tensor, by_source: bool, edge_ids: Tensor | None = None, merges: bool = False
) -> EdgeOrder | None:
    """Sort edges as a sparse matrix stores them. Return None if they are in order already.

    With `merges`, an edge that was drawn several times is listed once, as a COO matrix needs.
    """
    if edge_index.size(1) < 2:
        return None
    major, minor = edge_index.cpu().long() if by_source else edge_index.cpu().long().flip(0)
    keys = major * (minor.max() + 1) + minor
    if (keys.diff() >= int(merges)).all():
        return None
    if not merges:
        return EdgeOrder(keys.argsort(stable=True))
    ids = keys if edge_ids is None else edge_ids.cpu()
    order = ids.argsort(stable=True)
    order = order[keys[order].argsort(stable=True)]
    is_first = torch.ones_like(order, dtype=torch.bool)
    is_first[1:] = (keys[order].diff() != 0) | (ids[order].diff() != 0)
    return EdgeOrder(
        order[is_first], None if is_first.all() else (is_first.cumsum(0) - 1).bincount()
    )


def is_stored_by_source(matrix: Tensor | SparseTensor, name: str) -> bool:
    return (name == "adj") != (getattr(matrix, "layout", None) == torch.sparse_csc)


def adjacency_builder(
    matrix: Tensor | SparseTensor, name: str
) -> Callable[[Tensor, Tensor | None, Tensor | None, tuple[int, int]], Tensor | SparseTensor]:
    """Return a function that makes a batch's `adj_t` or `adj`, in the format of the user's matrix.

    The batch's matrix needs an entry for each edge, to match the rows of the edge attributes. It is
    built by hand, because torch's conversions would merge parallel edges.
    """
    if isinstance(matrix, SparseTensor):
        values, device = matrix.storage.value(), matrix.device()
    else:
        values = (
            stored_entries(matrix, _coalesced(matrix))[1] if matrix.is_sparse else matrix.values()
        )
        device = matrix.device
    by_source = is_stored_by_source(matrix, name)

    def build(
        edge_index: Tensor, edge_ids: Tensor | None, repeats: Tensor | None, size: tuple[int, int]
    ) -> Tensor | SparseTensor:
        chosen = None if values is None or edge_ids is None else values[edge_ids.to(device)]
        if chosen is None and isinstance(matrix, Tensor):
            chosen = values.new_ones((edge_index.size(1), *values.shape[1:]))
        if chosen is not None and repeats is not None:
            chosen = chosen * repeats.to(chosen).view(-1, *[1] * (chosen.ndim - 1))
        if order := storage_order(edge_index, by_source):  # Only with both `adj` and `adj_t`.
            edge_index = edge_index[:, order.positions]
            chosen = None if chosen is None else chosen[order.positions]
        edge_index = edge_index.to(device).long()
        if name == "adj_t":
            edge_index, size = edge_index.flip(0), (size[1], size[0])
        if isinstance(matrix, SparseTensor):
            row, col = edge_index
            return SparseTensor(row, None, col, chosen, size, is_sorted=True, trust_data=True)
        assert chosen is not None
        shape = (*size, *chosen.shape[1:])
        if matrix.is_sparse:
            # The batch has duplicate entries only if the user's matrix has some despite being
            # marked as coalesced. torch gets the gradients of duplicates wrong, so if gradients are
            # required, `coalesce()` is allowed to merge them.
            marked = not chosen.requires_grad
            return torch.sparse_coo_tensor(
                edge_index, chosen, shape, is_coalesced=marked, check_invariants=False
            ).coalesce()
        dim = int(matrix.layout == torch.sparse_csc)
        major, minor = edge_index[dim].contiguous(), edge_index[1 - dim].contiguous()
        pointers = torch.searchsorted(major, torch.arange(size[dim] + 1, device=device))
        make = torch.sparse_csc_tensor if dim else torch.sparse_csr_tensor
        return make(pointers, minor, chosen, shape, check_invariants=False)

    return build
