"""The `steadyloader` command: runs a subcommand, and turns its troubles into an exit status."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from steadyloader._cli.arguments import build_parser
from steadyloader._cli.errors import CommandError, tell

INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):  # A log may hold what the locale cannot write.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            _run(arguments)
            sys.stdout.flush()
        except CommandError as error:
            tell(error)
            return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except OSError as error:
        if error.filename is None:  # It may be standard output that is full.
            _discard_output()
        tell(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error)
        return 1
    return 0


def _discard_output() -> None:
    """Or Python would fail to flush it once more on exit, and say so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(arguments: argparse.Namespace) -> None:
    """Imports are made here, where a Ctrl-C during them is as quiet as any other."""
    from rich.console import Console

    from steadyloader._cli.logs import Filter, Form, show_logs
    from steadyloader._cli.reader import Reader
    from steadyloader._cli.report import show_report
    from steadyloader._cli.top import show_top

    class Terminal(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # rich would exit with the status of an error.

    console = Terminal(markup=False, emoji=False, highlight=False)
    with Reader(arguments.path) as reader:
        if arguments.command == "report":
            show_report(reader, console, arguments.html)
        elif arguments.command == "top":
            show_top(reader, console, arguments.rank)
        else:
            wanted = Filter(
                loaders=arguments.loader,
                ranks=arguments.rank,
                workers=arguments.worker,
                causes=arguments.cause,
                events=arguments.event,
                since=arguments.since,
                samples=arguments.samples,
            )
            form: Form = "json" if arguments.json else "stacks" if arguments.stacks else "lines"
            show_logs(reader, console, wanted, form, arguments.follow)
