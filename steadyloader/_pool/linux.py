"""What the pool asks of the Linux kernel: sockets without a path, ending processes, /proc."""

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path

import psutil

from steadyloader._memory.libc import libc
from steadyloader._pool.events import Vitals
from steadyloader._pool.messages import Usage, encode
from steadyloader._startup import variables_for_children

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_O_PATH = 0o10000000  # By number: `os` lacks it in several of conda-forge's builds of Python.
_RLIMIT_LOCKS, _TAG_BASE = 10, 1 << 40
# These remove a dead process's files from /dev/shm, and then exit by themselves.
_CLEANERS = re.compile(r"torch_shm_manager|multiprocess(ing)?\.resource_tracker")
_TGKILL = {"x86_64": 234, "aarch64": 131}  # By number: glibc has named it only since 2.30.
STACK_SIGNAL = signal.SIGRTMIN + 7  # Unlike SIGUSR1, no scheduler or user code is likely to use it.


@functools.cache
def _hash_seed() -> str:
    """The PYTHONHASHSEED that this process was started with, or else a fixed one.

    Scripts often set it in `os.environ`, too late to affect their own hashes. /proc has the
    environment as it was at the start.
    """
    found = None
    with contextlib.suppress(OSError):
        environment = Path("/proc/self/environ").read_bytes()
        found = re.search(rb"(?:^|\0)PYTHONHASHSEED=(\d+)\0", environment)
    return found[1].decode() if found and not sys.flags.ignore_environment else "0"


def environment_with(variables: dict[str, str]) -> dict[str, str]:
    return {**os.environ, **variables_for_children(), **variables, "PYTHONHASHSEED": _hash_seed()}


def start_python(
    module: str, config: object, fds: Iterable[int], env: dict[str, str], new_session: bool = False
) -> subprocess.Popen[bytes]:
    """Run `module.main(config)` in a fresh interpreter, which never imports the user's script.

    `env` is added to the environment. All such interpreters hash strings alike, so that user code
    which loops over a set sees one order in every pool, also after a restart.
    """
    code = (
        "import sys; sys.path[:] = sys.argv[2:]; "
        "from steadyloader._pool.messages import decode; "
        f"from {module} import main; main(decode(bytes.fromhex(sys.argv[1])))"
    )
    home = str(Path(__file__).parents[2])
    path = [*(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)), home]
    command = [sys.executable, "-u", "-c", code, encode(config).hex(), *path]
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        pass_fds=tuple(fds),
        env=environment_with(env),
        start_new_session=new_session,
    )


def open_listener() -> tuple[int, int]:
    """Return a listening Unix socket, and a handle to its path, which is already deleted.

    Connecting through `address(handle)` still works. So no file is ever left, the length of TMPDIR
    does not matter, and only a process that inherited the handle can connect.
    """
    with (
        tempfile.TemporaryDirectory(prefix="steadyloader-") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        directory = os.open(folder, _O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{directory}/socket")
            listener.listen(1024)
            listener.setblocking(False)
            handle = os.open("socket", _O_PATH, dir_fd=directory)
        finally:
            os.close(directory)
        return listener.detach(), handle


def address(handle: int) -> str:
    return f"ipc:///proc/self/fd/{handle}"


class Lifeline:
    """A pipe whose closing, also by the trainer's death, makes the kernel kill a process group.

    No Python has to run for that, so it works on a stopped process too. The parent-death signal
    would not do: it follows the thread that started the child. The trainer keeps the far end open
    as well, so that the signal still goes out when the supervisor is dead.
    """

    _all: set["Lifeline"] = set()  # noqa: RUF012
    _no_fork = threading.RLock()

    def __init__(self) -> None:
        with self._no_fork:
            self.far_end, self._near_end = os.pipe()
            self._all.add(self)

    def cut(self) -> None:
        with self._no_fork:
            if self in self._all:
                self._all.remove(self)
                os.close(self._near_end)
                os.close(self.far_end)

    @classmethod
    def _after_fork_in_child(cls) -> None:
        """A forked child must not keep the pool alive. The parent's end stays open."""
        cls._no_fork.release()
        for lifeline in list(cls._all):
            lifeline.cut()


def arm_lifeline(far_end: int, group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        fcntl.fcntl(far_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(far_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(far_end, fcntl.F_SETFL, os.O_ASYNC)


os.register_at_fork(
    before=Lifeline._no_fork.acquire,
    after_in_parent=Lifeline._no_fork.release,
    after_in_child=Lifeline._after_fork_in_child,
)


def _prctl(option: int, value: int | bytes) -> None:
    libc().prctl(option, value, 0, 0, 0)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def tag_descendants() -> None:
    """Put this process's pid on all that it starts from now on, for `kill_descendants`.

    The tag is the limit on file locks, which Linux passes on but does not enforce. Unlike a parent,
    a process group or an environment variable, it survives a crash, `setsid` and `env -i`.
    """
    with contextlib.suppress(OSError, ValueError):  # A sandbox may refuse.
        resource.setrlimit(_RLIMIT_LOCKS, (_TAG_BASE + os.getpid(), resource.RLIM_INFINITY))


def kill_descendants(tagged_by: int | None = None) -> None:
    """Kill this process's descendants: all, or those with one tag. Needs `adopt_orphans`."""
    tag = b"" if tagged_by is None else b" %d " % (_TAG_BASE + tagged_by)
    seen: set[psutil.Process] = set()
    searching = True
    while searching:  # One may have forked just before it was killed.
        searching = False
        for process in set(psutil.Process().children(recursive=True)) - seen:
            seen.add(process)
            with contextlib.suppress(psutil.Error, OSError):
                if tag in Path(f"/proc/{process.pid}/limits").read_bytes() and not _CLEANERS.search(
                    " ".join(process.cmdline())
                ):
                    searching = True
                    process.kill()


def set_name(name: str) -> None:
    """The name that `top` and `pgrep` show; at most 15 characters."""
    _prctl(_PR_SET_NAME, name.encode())


def wake_on_child_exit() -> tuple[socket.socket, int]:
    """Return a socket that becomes readable when a child exits, and its other end."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    return reader, writer.detach()


def ask_for_stacks(pid: int) -> None:
    """Signal a worker to dump its stacks, and continue it in case it is stopped.

    A stopped worker's signal goes to its main thread. If another thread took it, the main thread
    would run on meanwhile, and the dump would not show where it had stopped.
    """
    with contextlib.suppress(psutil.Error, ProcessLookupError):
        stopped = psutil.Process(pid).status() == psutil.STATUS_STOPPED
        if stopped and (tgkill := _TGKILL.get(os.uname().machine)):
            libc().syscall(*map(ctypes.c_long, (tgkill, pid, pid, STACK_SIGNAL)))
        else:
            os.kill(pid, STACK_SIGNAL)
        os.kill(pid, signal.SIGCONT)


def remove_openmp_marker() -> None:
    """LLVM's and Intel's OpenMP, which conda's torch has, note each process in /dev/shm.

    That only detects a second copy of themselves, and a process that is killed leaves the file.
    """
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}")


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    hint = " (by a person or the out-of-memory killer)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def status_bytes(status: bytes, field: bytes) -> int:
    """Read a size such as b"RssAnon" from the text of /proc/PID/status."""
    at = status.find(field + b":")
    return 1024 * int(status[at : at + 40].split()[1]) if at >= 0 else 0


def private_bytes(status: bytes) -> int:
    """Memory that is the process's alone. RSS and USS would count shared buffers too."""
    return status_bytes(status, b"RssAnon") + status_bytes(status, b"VmSwap")


def examine(serial: int, pid: int) -> Vitals | None:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            state, cpu = process.status(), sum(process.cpu_times()[:2])
        memory = private_bytes(Path(f"/proc/{pid}/status").read_bytes())
    except (psutil.Error, OSError):
        return None
    descriptors, waiting_in = 0, ""
    with contextlib.suppress(psutil.Error, OSError):  # These are hidden after a change of user.
        descriptors = process.num_fds()
        waiting_in = Path(f"/proc/{pid}/wchan").read_text().strip("0")
    return Vitals(serial, state, cpu, Usage(memory, descriptors), waiting_in)
