"""HGTSampler's batches a second, against the faster of HGTLoader with 0 and 2 workers."""

import functools
from collections.abc import Iterator
from typing import Any

from torch_geometric.loader import HGTLoader, NodeLoader

from steadyloader import HGTSampler, SteadyLoader
from stress.bench.rows import Row, best, consume, interleave, ratio
from stress.bench.throughput import PEER_SETTINGS, Contenders
from stress.graphs import mag

# batch_size, num_samples, and the batches that are timed. The first is PyG's example for ogbn-mag.
SETTINGS = (1024, [1024] * 4, 8), (128, [512] * 4, 12), (32, [16, 16], 400)
QUEUED = 4  # by two workers; a stretch starts after those


def hgt(rounds: int, scale: float = 1.0) -> Iterator[Row]:
    data = mag(scale)
    own = data.clone()  # The peer must not gain from the huge pages that SteadyLoader asks for.
    for batch_size, num_samples, count in SETTINGS:
        options: dict[str, Any] = {
            "input_nodes": "paper",
            "batch_size": batch_size,
            "shuffle": True,
        }
        # An HGTLoader is a NodeLoader with this sampler, whose edges need sorting only once.
        theirs = HGTLoader(data, num_samples, num_workers=1, **options).node_sampler
        contenders: Contenders = {}
        for label in "no workers", "2 workers":
            setting = PEER_SETTINGS[label]
            forks = {"multiprocessing_context": "fork"} if setting else {}
            peer = NodeLoader(data, theirs, **options, **setting, **forks)
            contenders[f"peer, {label}"] = functools.partial(
                consume, peer, skip=QUEUED, count=count
            )
        sampler = HGTSampler(own, num_samples)
        for workers in 0, 2:
            ours = SteadyLoader(own, neighbor_sampler=sampler, num_workers=workers, **options)
            consume(ours, count=2)
            # More batches than the peer's, since several that are quick to sample share a job.
            contenders[f"ours {workers}"] = functools.partial(
                consume, ours, skip=8 * QUEUED, count=8 * count
            )
        times = interleave(contenders, rounds)
        title = f"HGT, {batch_size} seeds, {num_samples}"
        yield ratio(f"{title}, 2 workers", times["ours 2"], best(times, "peer"), 2)
        yield ratio(f"{title}, no workers", times["ours 0"], times["peer, no workers"], 2)
