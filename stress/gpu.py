"""Time loading, the copy to the GPU and a training step, with a worker for each core."""

import argparse
import functools
import os
import sys
import time
from typing import Any

import torch
import torch_geometric
from torch_geometric.loader import NeighborLoader

from steadyloader import SteadyLoader
from stress.bench.rows import Result, best, interleave, print_rows, ratio
from stress.graphs import WORKLOADS, mag
from stress.model import Model

WARM_UP, BATCHES = 8, 64
WORK = {"loading": 0, "loading and the copy": 1, "loading, the copy and a training step": 2}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda", help="default: cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="of the graph (default: 1)")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each loader (default: 3)")


def _time(loader: Any, model: Model, device: torch.device, depth: int) -> Result:
    def clock() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    started, count = clock(), min(WARM_UP + BATCHES, len(loader))
    for number, batch in zip(range(1, count + 1), loader, strict=False):
        if depth > 0:
            batch = batch.to(device, non_blocking=True)
        if depth > 1:
            model.learn(batch)
        if number == min(WARM_UP, count - 1):
            started = clock()
    return Result((clock() - started) / max(count - WARM_UP, 1))


def main(arguments: argparse.Namespace) -> int:
    device, cores = torch.device(arguments.device), len(os.sched_getaffinity(0))
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. It needs a CUDA build: see `make gpu` in CONTRIBUTING.md.")
    data = mag(arguments.scale)
    model = Model(data, "paper", device=device)
    options = {**WORKLOADS["large"].options(), "pin_memory": device.type != "cpu"}
    loaders = {"ours": SteadyLoader(data.clone(), num_workers=cores, **options)}
    if torch_geometric.typing.WITH_PYG_LIB or torch_geometric.typing.WITH_TORCH_SPARSE:
        for workers in 0, cores:
            peer = NeighborLoader(data, num_workers=workers, **options)
            loaders[f"peer: NeighborLoader, {workers} workers"] = peer
    else:
        unpinned = {**options, "pin_memory": False}
        loaders["peer: none here, so ours without workers or pinning"] = SteadyLoader(
            data, **unpinned
        )
    print(f"{device}, {cores} cores and workers, torch {torch.__version__}")
    for title, depth in WORK.items():
        contenders: Any = {
            label: functools.partial(_time, loader, model, device, depth)
            for label, loader in loaders.items()
        }
        times = interleave(contenders, arguments.rounds)
        print_rows([ratio(title, times["ours"], best(times, "peer"), None)])
    return 0
