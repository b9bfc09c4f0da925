"""python -m stress COMMAND"""

import argparse
import sys

from stress import bench, demo, stalls


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m stress")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, bench, stalls):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.main)
    arguments = parser.parse_args()
    return int(arguments.run(arguments))


if __name__ == "__main__":
    sys.exit(main())
