"""Which worker to replace when the trainer's cgroup is nearly full. No I/O.

The kernel cannot be left to choose: under Kubernetes it kills all of a container's processes.
"""

from collections.abc import Collection

from steadyloader._log.text import size_text
from steadyloader._pool.policy.events import Pressure
from steadyloader._pool.policy.processes import ExitReason, Worker, leak_reason

# Shares of the cgroup's limit. Above RECYCLE_FROM, the worker that has grown most is replaced after
# its job. Above KILL_FROM, a worker that has grown within its job is killed at once.
RECYCLE_FROM, KILL_FROM = 0.9, 0.95
# A fork of the trainer also grows by copying inherited pages. Counting those means walking its page
# tables, so they are only counted above this share.
COUNT_COPIES_FROM = 0.8
MIN_GROWTH = 0.01  # Replacing a worker that has gained less than this share would not help.


def largest_grower(
    workers: Collection[Worker], pressure: Pressure
) -> tuple[Worker, ExitReason] | None:
    """Return the worker to replace and why: at once for a "runaway", else after its job."""
    held, limit, dirty = pressure.held, pressure.limit, dict(pressure.dirty)
    for each in workers:
        if each.serial in dirty and each.usage.baseline is not None:
            each.dirty_baseline = each.dirty_baseline or dirty[each.serial]
            each.dirty_growth = dirty[each.serial] - each.dirty_baseline
    if any(worker.is_going for worker in workers):  # An exiting worker will soon free memory.
        return None
    full = f"the job's cgroup holds {size_text(held)} of its {size_text(limit)}"
    worker = max(workers, key=_growth_in_job, default=None)
    if worker is None:
        return None
    if held > KILL_FROM * limit and (growth := _growth_in_job(worker)) > MIN_GROWTH * limit:
        assert worker.liveness.vitals is not None
        detail = f"had gained {size_text(growth)} in the middle of a batch, and {full}"
        facts = (("memory", worker.liveness.vitals.usage.memory),)
        return worker, ExitReason("runaway", detail, facts)
    worker = max(workers, key=_growth)
    if held > RECYCLE_FROM * limit and (growth := _growth(worker)) > MIN_GROWTH * limit:
        reason = leak_reason(worker.usage, "memory", growth)
        return worker, reason._replace(detail=f"{reason.detail}, and {full}")
    return None


def _growth(worker: Worker) -> int:
    return max(worker.usage.growth.memory, worker.dirty_growth - worker.usage.spike)


def _growth_in_job(worker: Worker) -> int:
    """Return a busy worker's memory above its baseline and what healthy batches need briefly."""
    usage, attempt, vitals = worker.usage, worker.attempt, worker.liveness.vitals
    if not (attempt and vitals and usage.baseline) or usage.is_cold(attempt.job.request.kind):
        return 0
    return vitals.usage.memory - usage.baseline.memory - usage.spike
