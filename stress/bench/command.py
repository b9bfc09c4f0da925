"""Time SteadyLoader beside the real NeighborLoader, which needs pyg-lib (`make bench`)."""

import argparse
import os
import sys
import warnings

import torch
import torch_geometric

from stress.bench.any_loader import datasets
from stress.bench.cores import cores
from stress.bench.hgt import hgt
from stress.bench.latency import starting, training
from stress.bench.rows import print_rows
from stress.bench.sampling import extras, sampling, scaling
from stress.bench.supervision import supervision
from stress.bench.sweeps import sweeps
from stress.bench.throughput import large, others, relational, shapes, small, transform

_WITH_THE_PEER = (
    large,
    transform,
    relational,
    others,
    small,
    shapes,
    sampling,
    starting,
    sweeps,
    training,
    hgt,
)
SECTIONS = {s.__name__: s for s in (*_WITH_THE_PEER, cores, datasets, scaling, extras, supervision)}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=SECTIONS, nargs="+", help="default: all")
    parser.add_argument(
        "--rounds",
        type=int,
        default=3,
        choices=range(1, 100),
        metavar="N",
        help="turns for each contender (default: 3)",
    )


def main(arguments: argparse.Namespace) -> int:
    sections = [SECTIONS[name] for name in arguments.only or SECTIONS]
    if set(sections) & set(_WITH_THE_PEER) and not torch_geometric.typing.WITH_PYG_LIB:
        sys.exit("NeighborLoader needs pyg-lib. `make bench` makes an environment that has it.")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print(
        f"torch {torch.__version__}, PyG {torch_geometric.__version__}, "
        f"{len(os.sched_getaffinity(0))} cores; median (least to most) of {arguments.rounds} rounds"
    )
    return max(print_rows(section(arguments.rounds)) for section in sections)
