"""Jobs for a `BarePool`, in a module that needs no torch."""

import os
import resource
import subprocess

import numpy as np

from steadyloader._pool import linux
from steadyloader._pool.worker import loop

MIB = 1 << 20


def spike_without_vm_hwm():
    real, edits = loop.status_bytes, []

    def status_bytes(status, field):
        edits.append(field)
        return 0 if field == b"VmHWM" else real(status, field)

    loop.status_bytes = status_bytes
    np.ones(64 * MIB, np.uint8)
    worker = object.__new__(loop._WorkerLoop)
    worker._status, worker._descriptors = (os.open(f"/proc/self/{n}", 0) for n in ("status", "fd"))
    worker._inherited, worker._shared = 0, loop.KeptSharedMemory(MIB)
    _, spike = worker._measure()
    return b"VmHWM" in edits, spike


def start_child_without_the_limit_on_locks():
    locks, real, refused = 10, resource.setrlimit, []

    def setrlimit(kind, limits):
        if kind == locks:
            refused.append(kind)
            raise ValueError("not allowed to raise maximum limit")
        real(kind, limits)

    tag = min(resource.getrlimit(kind)[0] % 2**64 for kind in (locks, resource.RLIMIT_RSS))
    if resource.getrlimit(locks)[0] != resource.RLIM_INFINITY:
        real(locks, (resource.RLIM_INFINITY,) * 2)
    resource.setrlimit = setrlimit
    linux.tag_descendants(tag)
    return bool(refused), os.getpid(), subprocess.Popen(["sleep", "600"]).pid
