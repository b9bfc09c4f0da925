"""Kernels and C libraries that lack something: gVisor, and old clusters."""

import errno
import mmap
import os
import random
import re
from pathlib import Path

from steadyloader._log.private_memory import private_bytes
from steadyloader._memory import libc, shared
from steadyloader._memory.shared import Arena
from tests.platforms import in_workers
from tests.pool.bare import BarePool
from tests.support import alive, wait_for

MIB = 1 << 20


def gvisors_status():
    return re.sub(rb"(Rss\w+|VmHWM|VmSwap):.*\n", b"", Path("/proc/self/status").read_bytes())


class Without:
    """The C library, less one function or with another in its place."""

    def __init__(self, name, stand_in=None):
        self._library, self._name, self._stand_in, self.asked = libc.libc(), name, stand_in, 0

    def __getattr__(self, name):
        if name != self._name:
            return getattr(self._library, name)
        self.asked += 1
        if self._stand_in is None:
            raise AttributeError(name)
        return self._stand_in


def test_without_rss_anon_private_memory_is_counted_and_shared_memory_is_not():
    assert b"RssAnon" not in gvisors_status()
    before = private_bytes(os.getpid(), gvisors_status())
    table = Arena("a test", frees_early=False).allocate(48 * MIB)
    table[:] = 1
    with mmap.mmap(-1, 24 * MIB, mmap.MAP_PRIVATE) as leak:
        leak.write(table[: 24 * MIB])
        assert 16 * MIB < private_bytes(os.getpid(), gvisors_status()) - before < 32 * MIB


def test_without_vm_hwm_what_a_batch_borrowed_is_still_known():
    with BarePool() as bare:
        fired, spike = bare.call(in_workers.spike_without_vm_hwm)
    assert fired and spike > 48 * MIB


def test_without_madv_remove_shared_memory_is_reused(monkeypatch, caplog):
    library = Without("madvise", lambda *_: -1)
    monkeypatch.setattr(shared, "libc", lambda: library)
    arena, chance, held = Arena("a test", frees_early=True), random.Random(0), []
    for _ in range(400):
        held = [*held[-3:], arena.allocate(chance.randint(1, MIB // 4))]
        assert not held[-1].any()
        held[-1][:] = 1
        assert all(block.all() for block in held)
    assert library.asked and os.fstat(arena.fd).st_size < 2 * MIB
    assert caplog.text.count("reuses its shared memory") == 1


def test_without_the_limit_on_locks_a_dead_workers_subprocess_still_ends():
    with BarePool() as bare:
        fired, worker_pid, child = bare.call(in_workers.start_child_without_the_limit_on_locks)
        assert fired and alive(child)
        os.kill(worker_pid, 9)
        wait_for(lambda: not alive(child))


def test_a_c_library_without_memfd_create(monkeypatch, caplog):
    library = Without("memfd_create")
    monkeypatch.setattr(libc, "libc", lambda: library)
    arena = Arena("a test", frees_early=True)
    assert library.asked and os.readlink(f"/proc/self/fd/{arena.fd}").startswith("/memfd:")
    assert not os.get_inheritable(arena.fd) and not caplog.text


def test_a_kernel_without_memfd_create(monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    library = Without("memfd_create", refuse)
    monkeypatch.setattr(libc, "libc", lambda: library)
    for _ in range(2):
        arena = Arena("a test", frees_early=True)
        arena.allocate(MIB)[:] = 1
        assert os.fstat(arena.fd).st_nlink == 0
    assert library.asked and caplog.text.count("has no memfd_create") == 1
