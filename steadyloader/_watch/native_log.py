"""Machine code that appends a record with all Python stacks to the log, when no Python can run.

No Python can run in a crash, under a fatal signal, or while a call holds the GIL.
`faulthandler.enable()` and `dump_traceback_later()` cannot write JSON, and each has one setting for
the whole process, which belongs to the user. So we compile handlers of our own with LLVM, in
milliseconds. They make only async-signal-safe calls, and get the stacks from faulthandler.
"""

import atexit
import ctypes
import faulthandler
import fcntl
import json
import os
import resource
import signal
from pathlib import Path

from llvmlite import binding, ir

from steadyloader._log.schema import Record, as_dict
from steadyloader._memory.libc import MEMFD_CREATE

# We register faulthandler for this signal only to call its handler directly. The signal is never
# sent: Lightning resets all signals after a fit, and this one would then end the process.
DUMP_SIGNAL = signal.SIGRTMIN + 8
MAX_STACKS, MAX_TEXT = 1 << 15, 1 << 13  # bytes
_SA_SIGINFO, _SA_ONSTACK = 4, 0x08000000
_WORD, _INT, _BYTE = ir.IntType(64), ir.IntType(32), ir.IntType(8)
_Text = ctypes.c_char * MAX_TEXT


class Action(ctypes.Structure):
    """glibc's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_size_t),
        ("mask", ctypes.c_char * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_size_t),
    )


class Memory(ctypes.Structure):
    """What Python prepares for the handlers, and their scratch space."""

    _fields_ = (
        ("owner", ctypes.c_int64),  # the pid that may log. Forked children inherit the handlers.
        ("dump", ctypes.c_size_t),  # faulthandler's handler, or 0 once Python is exiting
        ("is_writing", ctypes.c_int64),
        ("ticks", ctypes.c_int64),  # of the timer, since Python last ran
        ("tick_limit", ctypes.c_int64),  # the count of ticks at which a stall is logged
        ("exit_status", ctypes.c_int64),  # If not 0, a stall ends the process with this status.
        ("clock", ctypes.c_int64 * 2),
        ("previous", Action * 32),  # by signal
        ("heads", _Text * 32),  # each signal's record up to its stacks; a stall's is at index 0
        ("path", _Text),
        ("message", _Text),  # for standard error, at a stall
        ("tail", ctypes.c_char * 8),
        ("escapes", ctypes.c_char * 8 * 256),  # how JSON writes each byte
        ("stacks", ctypes.c_char * MAX_STACKS),
        ("line", ctypes.c_char * (MAX_TEXT + 6 * MAX_STACKS + 64)),
    )


class NativeLog:
    """Make one for a process. It is never freed, since a signal may come while Python exits."""

    def __init__(self) -> None:
        memory = self.memory = Memory(tail=b'"}\n')
        for byte in range(1, 256):
            memory.escapes[byte].value = json.dumps(chr(byte))[1:-1].encode()
        # faulthandler writes to this descriptor number. The handlers open it only while they write,
        # so the script cannot have closed it.
        spare = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63, 1 << 16) - 1
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        module = binding.parse_assembly(str(_handlers(ctypes.addressof(memory), spare)))
        machine = binding.Target.from_default_triple().create_target_machine(jit=True)
        self._engine = binding.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._libc = ctypes.CDLL(None)
        faulthandler.register(DUMP_SIGNAL, spare)
        memory.dump = self.action_of(DUMP_SIGNAL)
        atexit.register(setattr, memory, "dump", 0)
        self.on_timer: int = self._engine.get_function_address("on_timer")

    def action_of(self, number: int) -> int:
        """Return the address of a signal's handler, or 0 for the default, or 1 if it is ignored."""
        self._libc.sigaction(number, None, ctypes.byref(action := Action()))
        return int(action.handler)

    def intercept(self, number: int) -> None:
        """Log this signal's next arrival, and then hand it to the handler that it has now."""
        handler = self._engine.get_function_address("on_signal")
        action, previous = (
            Action(handler, flags=_SA_SIGINFO | _SA_ONSTACK),
            self.memory.previous[number],
        )
        self._libc.sigaction(number, ctypes.byref(action), ctypes.byref(previous))

    def write_to(self, path: Path) -> None:
        self.memory.path, self.memory.owner = os.fsencode(path), os.getpid()

    def prepare(self, number: int, record: Record) -> None:
        """Store the record to log for a signal, or for a stall at 0, as a `snprintf` format."""
        fields = {k: v for k, v in as_dict(record).items() if k not in ("time", "stacks")}
        text = json.dumps(fields, separators=(",", ":"))[1:-1].replace("%", "%%")
        self.memory.heads[number].value = f'{{"time":%ld.%03ld,{text},"stacks":"'.encode()


class _Function(ir.IRBuilder):
    """Builds one LLVM function over `Memory`. All its values, even addresses, are 64-bit ints."""

    def __init__(self, module: ir.Module, name: str, arguments: list[ir.Type], base: int) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), name)
        super().__init__(function.append_basic_block())
        self._base = base

    def at(self, field: str, index: ir.Value | None = None, size: int = 0) -> ir.Value:
        start = _WORD(self._base + getattr(Memory, field).offset)
        return start if index is None else self.add(start, self.mul(index, _WORD(size)))

    def pointer(self, address: ir.Value, kind: ir.Type = _WORD) -> ir.Value:
        return self.inttoptr(address, kind.as_pointer())

    def read(self, field: str) -> ir.Value:
        return self.load(self.pointer(self.at(field)))

    def libc(self, name: str, *arguments: ir.Value | int) -> ir.Value:
        signature = ir.FunctionType(_WORD, [], var_arg=True)
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, [_WORD(a) if isinstance(a, int) else a for a in arguments])

    def libc_int(self, name: str, *arguments: ir.Value | int) -> ir.Value:
        return self.sext(self.trunc(self.libc(name, *arguments), _INT), _WORD)

    def when(self, a: ir.Value, comparison: str, b: ir.Value | int) -> ir.IRBuilder:
        return self.if_then(self.icmp_signed(comparison, a, _WORD(b) if isinstance(b, int) else b))


def _handlers(base: int, spare: int) -> ir.Module:
    module = ir.Module()
    log = _log_function(_Function(module, "log_record", [_WORD], base), spare)

    f = _Function(module, "on_signal", [_INT, _WORD, _WORD], base)
    number, info = f.sext(f.function.args[0], _WORD), f.function.args[1]
    with f.when(f.libc_int("getpid"), "==", f.read("owner")):
        f.call(log, [number])
    f.libc("sigaction", number, f.at("previous", number, ctypes.sizeof(Action)), 0)
    # A faulting instruction faults again by itself, and the next handler then sees its context.
    code = f.sext(f.load(f.pointer(f.add(info, _WORD(8)), _INT)), _WORD)
    faults = (f.icmp_signed("==", number, _WORD(int(n))) for n in (signal.SIGSEGV, signal.SIGBUS))
    with f.if_then(f.not_(f.and_(f.or_(*faults), f.icmp_signed(">", code, _WORD(0))))):
        f.libc("raise", number)
    f.ret_void()

    f = _Function(module, "on_timer", [_WORD], base)
    f.store(ticks := f.add(f.read("ticks"), _WORD(1)), f.pointer(f.at("ticks")))
    with f.when(ticks, "==", f.read("tick_limit")):
        f.call(log, [_WORD(0)])
        f.libc("write", 2, f.at("message"), f.libc("strlen", f.at("message")))
        with f.when(f.read("exit_status"), "!=", 0):
            f.libc("_exit", f.read("exit_status"))
    f.ret_void()
    return module


def _log_function(f: _Function, spare: int) -> ir.Function:
    """Build `log_record`: dump the stacks to a memfd, escape them as JSON, and append a line."""
    # Several threads may crash at once. The others wait, or they would end the process too soon.
    with f.when(f.atomic_rmw("xchg", f.pointer(f.at("is_writing")), _WORD(1), "seq_cst"), "!=", 0):
        f.libc("sleep", 1)
        f.ret_void()

    name = f.at("tail")  # The file in memory needs a name, and any text will do.
    file = f.libc("syscall", MEMFD_CREATE[os.uname().machine], name, 1)
    copy = f.libc_int("fcntl", file, fcntl.F_DUPFD_CLOEXEC, spare)
    with f.when(copy, "==", spare), f.when(dump := f.read("dump"), "!=", 0):
        f.call(f.pointer(dump, ir.FunctionType(ir.VoidType(), [_INT])), [_INT(int(DUMP_SIGNAL))])
    # Of a long dump the end is kept, since the main thread comes last.
    excess = f.sub(f.libc("lseek", file, 0, os.SEEK_END), _WORD(MAX_STACKS))
    start = f.select(f.icmp_signed(">", excess, _WORD(0)), excess, _WORD(0))
    size = f.libc("pread", file, f.at("stacks"), MAX_STACKS, start)
    f.libc("close", copy), f.libc("close", file)

    f.libc("clock_gettime", 0, f.at("clock"))
    millis = f.sdiv(f.load(f.pointer(f.at("clock", _WORD(1), 8))), _WORD(10**6))
    head = f.at("heads", f.function.args[0], MAX_TEXT)
    length = f.libc_int("snprintf", f.at("line"), MAX_TEXT, head, f.read("clock"), millis)
    first_end = f.add(f.at("line"), length)

    before, test, body, after = f.block, *(f.append_basic_block() for _ in range(3))
    f.branch(test)
    f.position_at_end(test)
    index, end = f.phi(_WORD), f.phi(_WORD)
    f.cbranch(f.icmp_signed("<", index, size), body, after)
    f.position_at_end(body)
    byte = f.zext(f.load(f.pointer(f.at("stacks", index, 1), _BYTE)), _WORD)
    index.add_incoming(_WORD(0), before), index.add_incoming(f.add(index, _WORD(1)), body)
    end.add_incoming(first_end, before)
    end.add_incoming(f.libc("stpcpy", end, f.at("escapes", byte, 8)), body)
    f.branch(test)

    f.position_at_end(after)
    length = f.sub(f.libc("stpcpy", end, f.at("tail")), f.at("line"))
    log = f.libc_int("open", f.at("path"), os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
    f.libc("write", log, f.at("line"), length), f.libc("close", log)
    f.store(_WORD(0), f.pointer(f.at("is_writing")))
    f.ret_void()
    return f.function
