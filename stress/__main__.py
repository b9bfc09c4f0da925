"""python -m stress COMMAND"""

import argparse
import importlib
import sys

# Only the chosen command is imported, because most take seconds to import torch.
COMMANDS = {
    "demo": ("stress.demo", "train while one worker is killed and one hangs"),
    "soak": ("steadyloader._soak.command", "train for hours through faults, and check every batch"),
    "stalls": ("stress.stalls", "measure the wait after each kind of fault"),
    "bench": ("stress.bench.command", "time SteadyLoader beside NeighborLoader"),
    "labor": ("stress.labor", "train with layer-neighbor sampling beside uniform sampling"),
    "gpu": ("stress.gpu", "time loading, the copy to a GPU and a training step"),
    "memory": ("stress.memory.command", "measure what loaders, workers and ranks add to memory"),
}


def main() -> int:
    if sys.argv[1:2] == ["soak"]:  # It has a parser of its own.
        return int(importlib.import_module(COMMANDS["soak"][0]).main(sys.argv[2:]))
    parser = argparse.ArgumentParser(prog="python -m stress")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (source, about) in COMMANDS.items():
        command = commands.add_parser(name, help=about)
        if sys.argv[1:2] == [name]:
            module = importlib.import_module(source)
            command.description = module.__doc__
            module.configure(command)
            command.set_defaults(run=module.main)
    arguments = parser.parse_args()
    return int(arguments.run(arguments))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
