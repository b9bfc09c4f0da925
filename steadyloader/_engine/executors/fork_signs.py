"""The known signs that no fork of the trainer can run a loader's code, and what to tell the user.

The list is short on purpose. Any other failure is raised, since code that hangs or crashes a
worker would do the same to the trainer.
"""

import re
import sys
import threading
from pathlib import Path

import numba

from steadyloader._engine.stages import RunInTrainerError
from steadyloader._log.stacks import user_line
from steadyloader._log.text import short_line
from steadyloader._pool.messages import Incident
from steadyloader._pool.policy.processes import DEADLOCKED

_SPAWN = 'or pass multiprocessing_context="spawn"'
_IN_INIT = f"To have it supervised, do that in worker_init_fn instead, {_SPAWN}."
_REFUSES_FORKS = re.compile(
    r"Cannot re-initialize \w+ in forked subprocess|CUDA (driver )?error: initialization error"
    r"|autograd's threading in combination with fork"
)
_FORK_REFUSED = re.compile(r"could not be forked \((.*?)\)")
# Matches the innermost frames of a thread that waits for a thread pool or a queue.
_HANDS_OVER = re.compile(r'/(concurrent/futures/\w+|multiprocessing/pool|queue)\.py", line')
_PINNED = (
    "it uses memory that a fork does not get, such as pinned or RDMA pages",
    f"To have it supervised, keep that data in ordinary memory, {_SPAWN}.",
)


def refusal(cause: str) -> RunInTrainerError:
    return RunInTrainerError(
        f"the system refused to fork the trainer ({cause})",
        f"To have it supervised, free memory or raise the limit on processes, {_SPAWN}.",
    )


def lacks_pages() -> RunInTrainerError:
    return RunInTrainerError(*_PINNED)


def needs_connection(peer: str) -> RunInTrainerError:
    reason = (
        f"it reads from a connection to {peer} that the trainer opened, which workers cannot share"
    )
    return RunInTrainerError(reason, _IN_INIT.replace("do that", "connect"))


def lacks_a_thread(hang: Incident) -> RunInTrainerError:
    where = short_line(user_line(hang.stacks or "") or "an unknown line")
    reason = f"at {where} it waits for a thread that the trainer started, which a fork lacks"
    return RunInTrainerError(reason, _IN_INIT.replace("do that", "start the threads"), lasts=True)


def has_other_threads() -> bool:
    """Whether the script has Python threads besides the calling one."""
    ours = {t.ident for t in threading.enumerate() if t.name.startswith("steadyloader")}
    return len(sys._current_frames().keys() - ours) > 1


def waits_for_a_thread(hang: Incident) -> bool:
    frames = (hang.stacks or "").split("most recent call first")[-1].splitlines()[1:4]
    return hang.detail.endswith(DEADLOCKED) and any(map(_HANDS_OVER.search, frames))


def in_failures(details: list[str], has_served: bool) -> RunInTrainerError | None:
    """Return the error to raise if these failures show that no fork can run the user's code.

    `details` has an exception's summary, or how each attempt or worker start ended. `has_served`
    says whether these workers have delivered a batch.
    """
    if found := _REFUSES_FORKS.search(details[-1]):
        reason = f'it uses a library that the trainer has started and a fork cannot ("{found[0]}")'
        return RunInTrainerError(reason, f"To have it supervised, keep it on the CPU, {_SPAWN}.")
    if found := _FORK_REFUSED.search(details[-1]):
        return refusal(found[1])
    if all("killed by SIGTERM" in detail for detail in details) and _numba_uses_openmp():
        reason = "it calls parallel numba code, whose OpenMP aborts in a fork"
        remedy = f"To have it supervised, set NUMBA_THREADING_LAYER=workqueue, {_SPAWN}."
        return RunInTrainerError(reason, remedy, lasts=True)
    if not has_served and all("killed by SIGSEGV" in detail for detail in details):
        maps = Path("/proc/self/smaps").read_text(errors="replace")
        # dc: a fork lacks these pages
        if re.search(r"^VmFlags:(?!.* io ).* dc ", maps, re.MULTILINE):
            return RunInTrainerError(*_PINNED, lasts=True)
    return None


def _numba_uses_openmp() -> bool:
    try:
        return bool(numba.threading_layer() == "omp")
    except ValueError:  # No parallel code has run.
        return False
