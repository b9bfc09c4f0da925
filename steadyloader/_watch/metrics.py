"""A loader's figures as the flat dict that experiment trackers take."""

import re

from steadyloader._log.schema import CAUSES
from steadyloader._watch.monitor import Monitor


def metrics_of(monitor: Monitor) -> dict[str, int | float]:
    """The keys are always the same, so that each has a curve from the first step on."""
    counters, processes = monitor.counters, monitor.processes()
    workers, trainer = (
        [int(process.memory or 0) for process in processes if process.role == role]
        for role in ("worker", "trainer")
    )
    counts = "epoch", "batches", "skipped", "restarts", "retries", "hedges", "wait_seconds"
    incidents = {f"incidents_{cause}": counters.incidents[cause] for cause in CAUSES}
    figures = {
        **{name: getattr(counters, name) for name in counts},
        "wait_share": min(counters.wait_seconds / (counters.epoch_seconds or 1.0), 1.0),
        "longest_stall_seconds": counters.longest_wait,
        "workers": len(workers),
        "worker_memory_bytes": max(workers, default=0),
        "trainer_memory_bytes": sum(trainer),
        "incidents": sum(incidents.values()),
        **incidents,
    }
    # TensorBoard makes a folder of a key, and MLflow takes few characters.
    name = re.sub(r"[^\w-]+", "_", monitor.identity.name or "")
    prefix = f"steadyloader/{name}/" if name else "steadyloader/"
    return {prefix + key: value for key, value in figures.items()}
