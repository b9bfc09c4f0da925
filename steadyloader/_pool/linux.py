"""What the pool asks of the Linux kernel: sockets without a path, ending processes, /proc."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Container, Iterable
from pathlib import Path

import psutil

from steadyloader._log.private_memory import private_bytes
from steadyloader._memory.libc import libc
from steadyloader._pool.messages import Usage, encode
from steadyloader._pool.policy.events import Vitals
from steadyloader._startup import variables_for_children

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_PR_SET_PTRACER = 0x59616D61
_O_PATH = 0o10000000  # By number: `os` lacks it in several of conda-forge's builds of Python.
_TAG_LIMITS = 10, resource.RLIMIT_RSS  # 10 is RLIMIT_LOCKS.
# These remove a dead process's files from /dev/shm, and then exit by themselves.
_CLEANERS = re.compile(r"torch_shm_manager|multiprocess(ing)?\.resource_tracker")
_TGKILL = {"x86_64": 234, "aarch64": 131}  # By number: glibc has named it only since 2.30.
_SOCKET_PLACES = None, "/dev/shm", "/tmp", "/var/tmp"  # None is TMPDIR.
STACK_SIGNAL = signal.SIGRTMIN + 7  # Unlike SIGUSR1, no scheduler or user code is likely to use it.


def environment_with(variables: dict[str, str]) -> dict[str, str]:
    """Return a child's environment. Its fixed hash seed gives sets one order in every worker."""
    given = os.environ.get("PYTHONHASHSEED", "")  # A script may have set one that Python refuses.
    seed = given if given.isdecimal() and int(given) < 2**32 else "0"
    return {**os.environ, **variables_for_children(), **variables, "PYTHONHASHSEED": seed}


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # The script has deleted it.
        return "/"


def start_python(
    module: str, config: object, fds: Iterable[int], env: dict[str, str], new_session: bool = False
) -> subprocess.Popen[bytes]:
    """Run `module.main(config)` in a fresh interpreter, which never imports the user's script.

    `env` is added to the environment.
    """
    code = (
        "import sys; sys.path[:] = sys.argv[2:]; "
        "from steadyloader._pool.messages import decode; "
        f"from {module} import main; main(decode(bytes.fromhex(sys.argv[1])))"
    )
    home = str(Path(__file__).parents[2])
    here = working_directory()
    path = [*(os.path.join(here, entry) for entry in sys.path if isinstance(entry, str)), home]
    command = [sys.executable, "-u", "-c", code, encode(config).hex(), *path]
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        pass_fds=tuple(fds),
        cwd=here,
        env=environment_with(env),
        start_new_session=new_session,
    )


def open_listener() -> tuple[int, int]:
    """Return a listening Unix socket, and a handle to its path, which is already deleted.

    Connecting through `address(handle)` still works. So no file is ever left, the length of TMPDIR
    does not matter, and only a process that inherited the handle can connect.
    """
    refusals = []
    for place in _SOCKET_PLACES:
        try:
            return _listen_in(place)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            refusals.append(f"{place or 'TMPDIR'}: {error.strerror}")
    raise OSError(f"no folder can hold a socket ({'; '.join(refusals)}); set TMPDIR to a local one")


def _listen_in(place: str | None) -> tuple[int, int]:
    """Raises OSError on NFS, which keeps the deleted socket while it is open, so `rmdir` fails."""
    folder = tempfile.mkdtemp(prefix=f"steadyloader-{os.getpid()}-", dir=place)
    with contextlib.ExitStack() as undo:
        undo.callback(_remove_socket_folder, folder)
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        directory = os.open(folder, _O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{directory}/socket")
            listener.listen(1024)
            listener.setblocking(False)
            undo.callback(os.close, handle := os.open("socket", _O_PATH, dir_fd=directory))
        finally:
            os.close(directory)
        os.unlink(os.path.join(folder, "socket"))
        os.rmdir(folder)
        undo.pop_all()
    return listener.detach(), handle


def _remove_socket_folder(folder: str) -> None:
    """Try `unlink` and `rmdir` first, since `rmtree` needs a free descriptor."""
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(folder, "socket"))
    with contextlib.suppress(OSError):
        os.rmdir(folder)
    shutil.rmtree(folder, ignore_errors=True)


def message_pair() -> tuple[socket.socket, socket.socket]:
    """Return two connected sockets that keep messages apart, and block."""
    pair = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in pair:
        end.setblocking(True)  # The script may have set a default timeout.
    return pair


def address(handle: int) -> str:
    return f"ipc:///proc/self/fd/{handle}"


# No other thread forks while this is held. A child forked at the wrong moment would keep the end of
# a pipe open, and whoever waits for that end to close would wait for the child.
no_fork = threading.RLock()


class Lifeline:
    """A pipe whose closing, also by the trainer's death, makes the kernel kill a process group.

    No Python has to run for that, so it works on a stopped process too. The parent-death signal
    would not do: it follows the thread that started the child. The trainer keeps the far end open
    as well, so that the signal still goes out when the supervisor is dead.
    """

    _all: set["Lifeline"] = set()  # noqa: RUF012

    def __init__(self) -> None:
        with no_fork:
            self.far_end, self._near_end = os.pipe()
            self._all.add(self)

    def disarm(self) -> None:
        if self in self._all:
            fcntl.fcntl(self.far_end, fcntl.F_SETFL, 0)

    def cut(self) -> None:
        with no_fork:
            if self in self._all:
                self._all.remove(self)
                os.close(self._near_end)
                os.close(self.far_end)

    @classmethod
    def _after_fork_in_child(cls) -> None:
        """A forked child must not keep the pool alive. The parent's end stays open."""
        no_fork.release()
        for lifeline in list(cls._all):
            lifeline.cut()


def arm_lifeline(far_end: int, group: int) -> None:
    """Have the kernel send SIGKILL to the process group when the `Lifeline` is cut."""
    with contextlib.suppress(ProcessLookupError):
        fcntl.fcntl(far_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(far_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(far_end, fcntl.F_SETFL, os.O_ASYNC)


os.register_at_fork(
    before=no_fork.acquire,
    after_in_parent=no_fork.release,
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


def let_inspect(pid: int) -> None:
    """Where Yama restricts ptrace, let that process read which system call this one is in."""
    _prctl(_PR_SET_PTRACER, pid)


def tag_descendants(tag: int) -> None:
    """Tag every process that this one starts from now on with a number, for `kill_tagged`.

    The tag is the limit on file locks, or under gVisor that on RSS. Both are passed on but not
    enforced. Unlike a parent, a process group or an environment variable, a limit survives a crash,
    `setsid` and `env -i`.
    """
    for kind in _TAG_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # A sandbox may refuse.
            return resource.setrlimit(kind, (tag, resource.RLIM_INFINITY))
    return None


def _has_tag(pid: int, tags: Container[int]) -> bool:
    """Read the tag through libc: gVisor lacks /proc/PID/limits, and some Pythons `prlimit`."""
    limits = (ctypes.c_uint64 * 2)()
    return any(
        libc().prlimit(pid, kind, None, limits) == 0 and limits[0] in tags for kind in _TAG_LIMITS
    )


def tagged(tags: Container[int]) -> list[psutil.Process]:
    """Return the live processes with one of these tags, whoever their parent is by now."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if _has_tag(pid, tags) and not has_ended(pid):
                process = psutil.Process(pid)
                found += [process] * (not _CLEANERS.search(" ".join(process.cmdline())))
    return found


def kill_tagged(tags: Container[int]) -> None:
    killed: set[psutil.Process] = set()
    while new := set(tagged(tags)) - killed:  # One may have forked just before it was killed.
        killed |= new
        for process in new:
            with contextlib.suppress(psutil.Error):
                process.kill()


def reap_children() -> dict[int, int]:
    """Return the exit code of each child that has ended, by its pid."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            codes[found[0]] = os.waitstatus_to_exitcode(found[1])
    return codes


def has_ended(pid: int) -> bool:
    """A zombie counts as ended, since a container's init often reaps no orphans."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.Error:
        return True


def set_name(name: str) -> None:
    """The name that `top` and `pgrep` show; at most 15 characters."""
    _prctl(_PR_SET_NAME, name.encode())


def wake_on_child_exit() -> tuple[socket.socket, int]:
    """Return a socket that becomes readable when a child exits, and its other end."""
    reader, writer = socket.socketpair()
    reader.setblocking(True)  # The script may have set a default timeout.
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
    """Delete the file that LLVM's or Intel's OpenMP (in conda's torch) puts in /dev/shm.

    OpenMP only uses the file to detect a second copy of itself. A killed process would leave it.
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


def examine(serial: int, pid: int) -> Vitals | None:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            state, cpu = process.status(), sum(process.cpu_times()[:2])
        memory = private_bytes(pid)
    except (psutil.Error, OSError):
        return None
    descriptors, waiting_in = 0, ""
    with contextlib.suppress(psutil.Error, OSError):  # These are hidden after a change of user.
        descriptors = process.num_fds()
        waiting_in = Path(f"/proc/{pid}/wchan").read_text().strip("0")
    return Vitals(serial, state, cpu, Usage(memory, descriptors), waiting_in)
