"""Measure what loaders, workers and ranks add to memory."""

import argparse

from stress.bench.rows import print_rows
from stress.memory.folders import beyond_memory, ranks
from stress.memory.forks import forking
from stress.memory.loaders import planning, sharding, sharing, sorting
from stress.memory.tables import importing, importing_beyond_memory

SECTIONS = {
    s.__name__: s
    for s in (
        sharing,
        forking,
        sorting,
        ranks,
        beyond_memory,
        sharding,
        planning,
        importing,
        importing_beyond_memory,
    )
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=SECTIONS, nargs="+", help="default: all")


def main(arguments: argparse.Namespace) -> int:
    return max(print_rows(SECTIONS[name]()) for name in arguments.only or SECTIONS)
