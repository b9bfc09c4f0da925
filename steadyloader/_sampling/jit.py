"""How kernels are compiled and cached, and the machine operations that numba lacks."""

import contextlib
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, serialize, types
from numba.core.caching import FunctionCache, NullCache
from numba.extending import intrinsic

from steadyloader._log.progress import announce_compiling
from steadyloader._sampling.kernel_files import KernelFiles

F = TypeVar("F", bound=Callable[..., Any])

# How many items ahead of a random read its address is prefetched. The figure covers one trip to
# memory with a miss of the TLB.
AHEAD = 48
CACHE_LINE = 64
# numba tests each signed index for being negative, which slows a tight loop.
unsigned: Any = np.uint64
ZERO: Any = np.int64(0)  # numba would compile a step once more for a literal 0.

_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()


class _NoCache(NullCache):
    def load_overload(self, sig: Any, target_context: Any) -> None:
        announce_compiling("set NUMBA_CACHE_DIR to a writable directory to have them cached")


class _Cache(FunctionCache):
    """numba's disk cache, made optional: a full disk or a damaged file only costs a compile."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        tools = f"{sys.implementation.cache_tag} {numba.__version__} {np.__version__}"
        self._cache_file = KernelFiles(self.cache_path, name, tools, serialize.dumps)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # numba watches a kernel's own file only, but kernels inline steps from their neighbours.
        return (*super()._index_key(sig, codegen), _SOURCES)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            found = super().load_overload(sig, target_context)
        except Exception:
            found = None
        if found is None:
            announce_compiling("they are then cached")
        return found

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


def step(function: F, **options: Any) -> F:
    """Compile a function that only kernels call."""
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(F, numba.njit(function, **options))


def inner_step(function: F) -> F:
    """For a step that runs for each edge. It allocates nothing, and so counts no references."""
    return step(function, forceinline=True, _nrt=False)


def allocating_step(function: F) -> F:
    """For a step that allocates though an `inner_step` calls it, whose options it would inherit."""
    return step(function, _nrt=True)


def kernel(function: F) -> F:
    """Compile a function that Python calls. It runs without the GIL and checks no bounds."""
    compiled = numba.njit(function, nogil=True, no_cfunc_wrapper=True, error_model="numpy")
    try:
        compiled._cache = _Cache(function)
    except (RuntimeError, OSError):  # No directory is writable.
        compiled._cache = _NoCache()
    return cast(F, compiled)


_BYTES = ir.IntType(8).as_pointer()


def _prefetch(_context: Any, address: Any) -> Any:
    def build(_target: Any, builder: Any, _signature: Any, args: Any) -> None:
        i32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [_BYTES, i32, i32, i32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], signature)
        for_reading, every_level, as_data = i32(0), i32(3), i32(1)
        pointer = builder.inttoptr(args[0], _BYTES)
        builder.call(function, [pointer, for_reading, every_level, as_data])

    return types.void(types.int64), build


def _copy_bytes(_context: Any, target: Any, source: Any, size: Any) -> Any:
    def build(_target: Any, builder: Any, _signature: Any, args: Any) -> None:
        to, from_ = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, to, from_, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


def _stream_line(_context: Any, target: Any, source: Any) -> Any:
    def build(_target: Any, builder: Any, _signature: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), CACHE_LINE // 8).as_pointer()
        to, from_ = (builder.inttoptr(address, line) for address in args)
        store = builder.store(builder.load(from_, align=1), to, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), build


def _fence(_context: Any) -> Any:
    def build(_target: Any, builder: Any, _signature: Any, _args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), build


def _int64_at(_context: Any, address: Any) -> Any:
    def build(_target: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], ir.IntType(64).as_pointer()))

    return types.int64(types.int64), build


def _high_product(_context: Any, a: Any, b: Any) -> Any:
    def build(_target: Any, builder: Any, _signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(factor, wide) for factor in args))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), build


prefetch = intrinsic(_prefetch)  # (address): start loading it. Any address is harmless.
copy_bytes = intrinsic(_copy_bytes)  # (target, source, size): memcpy.
stream_line = intrinsic(_stream_line)  # (aligned target, source): copy a line, past the caches.
fence = intrinsic(_fence)  # (): let other cores see what was streamed.
int64_at = intrinsic(_int64_at)  # (address): read it.
high_product = intrinsic(_high_product)  # (a, b): the upper 64 bits of a * b.


@step
def prefetch_row(array: Any, row: int) -> None:
    prefetch(numba.int64(array.ctypes.data) + row * array.strides[0])
