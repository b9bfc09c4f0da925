"""The trainer's processes, as the kernel shows them from outside."""

import contextlib
import functools
import os
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from steadyloader._log.private_memory import private_bytes
from steadyloader._pool.linux import examine
from steadyloader._pool.wiring import RESULTS

REMEMBERED = 120.0  # seconds for which an ended process is known; its pid may then be reused
_SUPERVISOR = "steady-watchdog"
_PRIVATE = re.compile(rb"^(?:Pss_Anon|SwapPss): +(\d+)", re.MULTILINE)


@dataclass
class Member:
    process: psutil.Process
    parent: "Member | None"
    name: str = ""
    excused: bool = False  # Whether a fault was aimed at it, or its pool was closed.
    ended_at: float | None = None

    @property
    def may_end(self) -> bool:
        """Whether this process or an ancestor is excused, or the trainer above it has ended."""
        if self.excused or self.parent is None:
            return self.excused
        lost_its_trainer = self.parent.ended_at is not None and not self.parent.is_of_a_pool
        return lost_its_trainer or self.parent.may_end

    @property
    def is_of_a_pool(self) -> bool:
        """Whether this is a pool's process or a descendant of one. A script may have others too."""
        return self.name.startswith("steady-") or bool(self.parent and self.parent.is_of_a_pool)

    @functools.cached_property
    def own_imports(self) -> int:
        """Bytes that a replacement template held when first asked, and 0 for any other process.

        A pool's first template shares the fork server's imports, but a later one has its own. So
        faults move the tree's memory up and down by a copy of torch, which would hide any trend.
        """
        if self.name != "steady-template" or not self.parent or self.parent.name != _SUPERVISOR:
            return 0
        is_forked = self.process.cmdline() == self.parent.process.cmdline()
        return 0 if is_forked else private_bytes(self.process.pid)


class TreeUsage(NamedTuple):
    memory: int
    descriptors: int
    threads: int


class ProcessTree:
    def __init__(self, trainer: int) -> None:
        self.root = Member(psutil.Process(trainer), None)
        self.members = {trainer: self.root}
        self._templates: list[Member] = []

    def adopt(self, template: int | None) -> None:
        """Also track a template that is no longer a descendant of the trainer.

        That happens when a template's standby copy, its twin, outlives its parent and takes over.
        """
        self._templates = [member for member in self._templates if member.ended_at is None]
        if template and all(member.process.pid != template for member in self._templates):
            with contextlib.suppress(psutil.Error):
                if (process := psutil.Process(template)).ppid() not in self.members:
                    self._templates.append(self.members.setdefault(template, Member(process, None)))

    def scan(self, now: float) -> None:
        for root in self.root, *self._templates:
            with contextlib.suppress(psutil.Error):
                for process in root.process.children(recursive=True):  # Parents come first.
                    known = self.members.get(process.pid)
                    if known is None or known.process != process:
                        with contextlib.suppress(psutil.Error):
                            parent = self.members.get(process.ppid())
                            self.members[process.pid] = Member(process, parent)
        for pid, member in list(self.members.items()):
            if member.ended_at is None:
                try:
                    with member.process.oneshot():
                        member.name, state = member.process.name(), member.process.status()
                except psutil.Error:
                    state = psutil.STATUS_ZOMBIE
                if state == psutil.STATUS_ZOMBIE:
                    member.ended_at = now
            elif now - member.ended_at > REMEMBERED:
                del self.members[pid]

    def alive(self, pid: int | None) -> bool:
        return pid in self.members and self.members[pid].ended_at is None

    def living(self) -> list[int]:
        return [pid for pid in self.members if self.alive(pid)]

    def signal(self, pids: Iterable[int], number: int) -> list[int]:
        """Signal these pids, and return those reached. Pids outside the tree are skipped."""
        reached = []
        for pid in filter(self.alive, pids):
            with contextlib.suppress(psutil.NoSuchProcess):
                self.members[pid].process.send_signal(number)
                reached.append(pid)
        return reached

    def usage(self) -> TreeUsage | None:
        """Return the tree's totals. Call only while no template is importing: see `own_imports`."""
        living = self.living()
        try:
            imports = sum(self.members[pid].own_imports for pid in living)
        except (psutil.Error, OSError):
            return None
        whole = usage_of(living, [pid for pid in living if self.members[pid].name == _SUPERVISOR])
        return whole and whole._replace(memory=whole.memory - imports)

    def memory_of(self, trainers: list[int]) -> int:
        """Return the trainers' memory, or that of the root process if no trainer is known."""
        found = (examine(0, pid) for pid in trainers or [self.root.process.pid])
        return sum(vitals.usage.memory for vitals in found if vitals)

    def is_stopped(self, pid: int) -> bool:
        with contextlib.suppress(psutil.Error):
            return self.alive(pid) and self.members[pid].process.status() == psutil.STATUS_STOPPED
        return False


def usage_of(pids: Iterable[int], supervisors: Container[int] = ()) -> TreeUsage | None:
    """Memory is each process's share of private pages, and all shared memory that any has open.

    Mapped files are left out: the kernel drops their pages when it likes. So are the result slots
    of these supervisors. Their number is fixed, but each grows to its largest result, which takes
    minutes and would read as a leak. Return None if a process ended meanwhile.
    """
    memory = descriptors = threads = 0
    files, slots = {}, set()
    try:
        for pid in pids:
            home = Path("/proc", str(pid))
            memory += 1024 * sum(map(int, _PRIVATE.findall((home / "smaps_rollup").read_bytes())))
            threads += len(os.listdir(home / "task"))
            for link in (home / "fd").iterdir():
                descriptors += 1
                with contextlib.suppress(FileNotFoundError):
                    if (name := os.readlink(link)).startswith(("/memfd:", "/dev/shm/")):
                        status = link.stat()
                        files[file := (status.st_dev, status.st_ino)] = 512 * status.st_blocks
                        if pid in supervisors and name.startswith(f"/memfd:{RESULTS}"):
                            slots.add(file)
    except OSError:
        return None
    memory += sum(size for file, size in files.items() if file not in slots)
    return TreeUsage(memory, descriptors, threads)
