"""Batches a second, against the best of NeighborLoader's settings."""

import concurrent.futures
import functools
import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch_geometric.loader import NeighborLoader

from steadyloader import SteadyLoader
from stress.bench.rows import Result, Row, best, consume, interleave, ratio
from stress.graphs import (
    BIDIRECTIONAL,
    INFERENCE,
    MEDIUM,
    WORKLOADS,
    hubs,
    mag,
    many_types,
    relational_options,
    shop,
)

TUNED_MALLOC = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"
STRETCH = {"skip": 8, "count": 24}  # for large batches; small ones are timed by whole epochs
PEER_SETTINGS: dict[str, dict[str, Any]] = {
    "no workers": {},
    "1 worker": {"num_workers": 1},
    "2 workers": {"num_workers": 2},
    "1 worker, filter_per_worker=False": {"num_workers": 1, "filter_per_worker": False},
    "2 workers, filter_per_worker=False": {"num_workers": 2, "filter_per_worker": False},
}

Contenders = dict[str, Callable[[], Result]]


def _peers(data: Any, options: dict[str, Any], stretch: dict[str, int], *only: str) -> Contenders:
    """Persistent workers can only help a whole epoch, and make no difference within one."""
    sampler, contenders = NeighborLoader(data, **options).node_sampler, {}
    for label, setting in PEER_SETTINGS.items():
        if setting:
            setting = {
                **setting,
                "persistent_workers": not stretch,
                "multiprocessing_context": "fork",
            }
        if label in only or not only:
            loader = NeighborLoader(data, neighbor_sampler=sampler, **options, **setting)
            contenders[f"peer, {label}"] = functools.partial(consume, loader, **stretch)
    return dict(contenders)


def _ours(data: Any, options: dict[str, Any], stretch: dict[str, int], *counts: int) -> Contenders:
    data = data.clone()  # The peer must not gain from the huge pages that SteadyLoader asks for.
    loaders = {count: SteadyLoader(data, num_workers=count, **options) for count in counts}
    for loader in loaders.values():
        consume(loader, count=12)
    return {f"ours {n}": functools.partial(consume, x, **stretch) for n, x in loaders.items()}


@functools.cache
def _tuned_peers() -> Contenders:
    return _peers(mag(), WORKLOADS["large"].options(), STRETCH)


def _measure_tuned(label: str) -> Result:
    return _tuned_peers()[f"peer, {label}"]()


def large(rounds: int) -> Iterator[Row]:
    data, options = mag(), WORKLOADS["large"].options()
    contenders = _peers(data, options, STRETCH) | _ours(data, options, STRETCH, 0, 2)
    # malloc reads its settings when a process starts.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, GLIBC_TUNABLES=TUNED_MALLOC):
            pool.submit(_measure_tuned, "no workers").result()
        for label in PEER_SETTINGS:
            contenders[f"tuned peer, {label}"] = functools.partial(
                lambda label: pool.submit(_measure_tuned, label).result(), label
            )
        times = interleave(contenders, rounds)
    yield ratio("large, 2 workers", times["ours 2"], best(times, "peer"), 5)
    yield ratio("large, against tuned malloc", times["ours 2"], best(times, "tuned"), 2.5)
    yield ratio("large, no workers", times["ours 0"], times["peer, no workers"], 5)


def _halve_the_papers(batch: Any) -> Any:
    batch["paper"].x = batch["paper"].x * 0.5
    return batch


def unchanged(batch: Any) -> Any:
    return batch


def _rows(
    title: str,
    data: Any,
    options: dict[str, Any],
    stretch: dict[str, int],
    rounds: int,
    targets: dict[int, float | None],
) -> Iterator[Row]:
    """`targets` has one for each of our worker counts. The peer has 0 and 2 workers."""
    peers = _peers(data, options, stretch, "no workers", "2 workers")
    ours = _ours(data, options, stretch, *targets)
    if forks := "transform" in options and not stretch:  # Each timed epoch then begins with forks.
        ours["persistent"] = _ours(data, options | {"persistent_workers": True}, {}, 2)["ours 2"]
    times = interleave(peers | ours, rounds)
    for count, target in targets.items():
        peer = best(times, "peer") if count else times["peer, no workers"]
        yield ratio(f"{title}, {count or 'no'} workers", times[f"ours {count}"], peer, target)
    if forks:
        yield ratio(
            f"{title}, 2 persistent workers", times["persistent"], best(times, "peer"), None
        )


def transform(rounds: int) -> Iterator[Row]:
    medium = {"skip": 16, "count": 200}
    for name, workload, stretch, targets in (
        ("large", WORKLOADS["large"], STRETCH, {unchanged: 4.5, _halve_the_papers: 3.5}),
        ("medium", MEDIUM, medium, {_halve_the_papers: 3}),
        ("small", WORKLOADS["small"], {}, {unchanged: 2.5, _halve_the_papers: 2}),
    ):
        data = None
        gc.collect()  # The peers' loaders are in cycles. The last graph would slow every fork.
        data, options = mag(workload.scale), workload.options()
        for function, aim in targets.items():
            what = "" if function is unchanged else " of features"
            given = {**options, "transform": function}
            yield from _rows(
                f"{name} with a transform{what}", data, given, stretch, rounds, {2: aim}
            )


def relational(rounds: int) -> Iterator[Row]:
    yield from _rows(
        "relational", data := shop(), relational_options(data), {}, rounds, {2: 3.5, 0: 3.5}
    )


def others(rounds: int) -> Iterator[Row]:
    data, both_ways = mag(), {**BIDIRECTIONAL.options(), "subgraph_type": "bidirectional"}
    yield from _rows(
        "medium", data, MEDIUM.options(), {"skip": 16, "count": 200}, rounds, {2: 3.5, 0: 3.5}
    )
    stretch = {"skip": 8, "count": 80}
    yield from _rows("bidirectional", data, both_ways, stretch, rounds, {2: 4, 0: 4})
    yield from _rows("inference", data, INFERENCE.options(), stretch, rounds, {2: 3, 0: 3})


def small(rounds: int) -> Iterator[Row]:
    data, options = mag(WORKLOADS["small"].scale), WORKLOADS["small"].options()
    times = interleave(_peers(data, options, {}) | _ours(data, options, {}, 0, 2), rounds)
    yield ratio("small, 2 workers", times["ours 2"], best(times, "peer"), 4)
    yield ratio("small, 2 workers each", times["ours 2"], best(times, "peer, 2 workers"), 10)
    yield ratio("small, no workers", times["ours 0"], times["peer, no workers"], 4)


def shapes(rounds: int) -> Iterator[Row]:
    options: dict[str, Any] = {"num_neighbors": [15, 10, 5], "batch_size": 1024, "shuffle": True}
    data, stretch = hubs(), {"skip": 6, "count": 12}
    times = interleave(_peers(data, options, stretch) | _ours(data, options, stretch, 2), rounds)
    yield ratio("power-law hubs, [15, 10, 5]", times["ours 2"], best(times, "peer"), 3)

    data, options = many_types(), {**WORKLOADS["small"].options(), "input_nodes": "n0"}
    times = interleave(_peers(data, options, {}) | _ours(data, options, {}, 2), rounds)
    yield ratio("10 node types, 30 edge types", times["ours 2"], best(times, "peer"), 2)
