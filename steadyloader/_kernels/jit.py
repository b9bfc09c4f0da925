"""How kernels are compiled and cached, and the machine operations that numba lacks.

A "kernel" is a compiled function that Python calls. A "step" is one that only compiled code calls.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import CPUDispatcher
from numba.core.typing import Signature
from numba.extending import intrinsic

from steadyloader._kernels.kernel_files import KernelFiles
from steadyloader._log.progress import announce_compiling

F = TypeVar("F", bound=Callable[..., object])

# How many items ahead of a random read its address is prefetched. The figure covers one trip to
# memory with a miss of the TLB.
AHEAD = 48
CACHE_LINE = 64
# Cast an index with this in a tight loop: numba tests each signed index for being negative.
unsigned: Any = np.uint64
ZERO: Any = np.int64(0)  # Pass this for 0: numba would compile a step once more for the literal.

_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
).hexdigest()


class _Kernel(CPUDispatcher):
    """A dispatcher that lets a signal handler's exception through, such as KeyboardInterrupt.

    numba runs a little Python when a kernel returns. Pending signal handlers run there, and their
    exceptions come out wrapped in SystemError.
    """

    cache_advice = ""  # shown when the kernel compiles; set only if it cannot be cached on disk

    def __call__(self, *arguments: object, **named: object) -> object:
        try:
            return super().__call__(*arguments, **named)
        except SystemError as error:  # What Ctrl-C or a handler raised is its innermost cause.
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__ is not None:
                cause = cause.__cause__
        raise cause

    def compile(self, signature: object) -> object:
        if self.cache_advice:
            announce_compiling(self.cache_advice)
        return super().compile(signature)


def step(function: F, **options: object) -> F:
    """Compile a function that only kernels call."""
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(F, numba.njit(function, **options))


def inner_step(function: F) -> F:
    """Compile a step of a hot loop: inlined, without reference counts, so it must not allocate."""
    return step(function, forceinline=True, _nrt=False)


def allocating_step(function: F) -> F:
    """Compile a step that allocates. Below an `inner_step` it would inherit `_nrt=False`."""
    return step(function, _nrt=True)


def kernel(function: F) -> F:
    """Compile a function that Python calls. It runs without the GIL and checks no bounds."""
    compiled = numba.njit(function, nogil=True, no_cfunc_wrapper=True, error_model="numpy")
    if type(compiled) is not CPUDispatcher:  # NUMBA_DISABLE_JIT is set.
        return function
    compiled.__class__ = _Kernel
    try:
        from steadyloader._compat.numba_cache import KernelCache

        on_miss = functools.partial(announce_compiling, "they are then cached")
        KernelCache(function, KernelFiles, _SOURCES, on_miss).serve(compiled)
    except (ImportError, AttributeError, TypeError, NotImplementedError):
        compiled.cache_advice = f"they cannot be cached with numba {numba.__version__}"
    except (RuntimeError, OSError):
        compiled.cache_advice = "set NUMBA_CACHE_DIR to a writable directory to have them cached"
    return cast(F, compiled)


_Intrinsic = tuple[Signature, Callable[..., object]]  # its types, and what emits its code
_BYTES = ir.IntType(8).as_pointer()


def _prefetch_with(locality: int) -> _Intrinsic:
    def build(
        _target: object, builder: ir.IRBuilder, _signature: object, args: Sequence[ir.Value]
    ) -> None:
        i32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [_BYTES, i32, i32, i32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], signature)
        for_reading, as_data = i32(0), i32(1)
        pointer = builder.inttoptr(args[0], _BYTES)
        builder.call(function, [pointer, for_reading, i32(locality), as_data])

    return types.void(types.int64), build


def _prefetch(_context: object, address: types.Type) -> _Intrinsic:
    return _prefetch_with(locality=3)


def _prefetch_far(_context: object, address: types.Type) -> _Intrinsic:
    return _prefetch_with(locality=2)


def _take_number(_context: object, address: types.Type) -> _Intrinsic:
    def build(
        _target: object, builder: ir.IRBuilder, _signature: object, args: Sequence[ir.Value]
    ) -> ir.Value:
        i64 = ir.IntType(64)
        return builder.atomic_rmw(
            "add", builder.inttoptr(args[0], i64.as_pointer()), i64(1), "seq_cst"
        )

    return types.int64(types.int64), build


def _copy_bytes(
    _context: object, target: types.Type, source: types.Type, size: types.Type
) -> _Intrinsic:
    def build(
        _target: object, builder: ir.IRBuilder, _signature: object, args: Sequence[ir.Value]
    ) -> None:
        to, from_ = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, to, from_, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


def _stream_line(_context: object, target: types.Type, source: types.Type) -> _Intrinsic:
    def build(
        _target: object, builder: ir.IRBuilder, _signature: object, args: Sequence[ir.Value]
    ) -> None:
        line = ir.VectorType(ir.IntType(64), CACHE_LINE // 8).as_pointer()
        to, from_ = (builder.inttoptr(address, line) for address in args)
        store = builder.store(builder.load(from_, align=1), to, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), build


def _fence(_context: object) -> _Intrinsic:
    def build(_target: object, builder: ir.IRBuilder, _signature: object, _args: object) -> None:
        builder.fence("seq_cst")

    return types.void(), build


def _int64_at(_context: object, address: types.Type) -> _Intrinsic:
    def build(
        _target: object, builder: ir.IRBuilder, _signature: object, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.load(builder.inttoptr(args[0], ir.IntType(64).as_pointer()))

    return types.int64(types.int64), build


def _high_product(_context: object, a: types.Type, b: types.Type) -> _Intrinsic:
    def build(
        _target: object, builder: ir.IRBuilder, _signature: object, args: Sequence[ir.Value]
    ) -> ir.Value:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(factor, wide) for factor in args))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), build


prefetch = intrinsic(_prefetch)  # (address): start loading it. Any address is harmless.
prefetch_far = intrinsic(_prefetch_far)  # (address): the same, but not into the first-level cache.
take_number = intrinsic(_take_number)  # (address): add 1 atomically, and return the old int64.
copy_bytes = intrinsic(_copy_bytes)  # (target, source, size): memcpy.
stream_line = intrinsic(_stream_line)  # (aligned target, source): copy a line, past the caches.
fence = intrinsic(_fence)  # (): let other cores see what was streamed.
int64_at = intrinsic(_int64_at)  # (address): read it.
high_product = intrinsic(_high_product)  # (a, b): the upper 64 bits of a * b.


@step
def prefetch_row(array: np.ndarray, row: int) -> None:
    prefetch(numba.int64(array.ctypes.data) + row * array.strides[0])


@step
def copy_items(
    target: np.ndarray, at: int | np.int64, source: np.ndarray, start: int, count: int
) -> None:
    """Copy between vectors of int64. numba's own slice assignment compiles far more slowly."""
    to, from_ = np.int64(target.ctypes.data), np.int64(source.ctypes.data)
    copy_bytes(to + 8 * at, from_ + 8 * start, 8 * count)
