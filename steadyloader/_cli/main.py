"""The `steadyloader` command: runs a subcommand, and turns its troubles into an exit status."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from steadyloader._cli.arguments import build_parser, loader_variables
from steadyloader._cli.errors import CommandError, tell
from steadyloader._cli.run import run_script
from steadyloader._log.reader import LogError, LogReader, log_path

PROBLEM_FOUND = 3  # 1 is for a log that cannot be read, and 2 for a bad flag.
INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    if argv[:1] == ["soak"]:
        from steadyloader._soak import command

        return command.main(argv[1:])
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return 2
    if arguments.command == "run" and not set(arguments.words) - {"--"}:
        parser.error("run needs a script: steadyloader run SCRIPT [ARG ...]")
    if arguments.command == "run":
        os.environ.update(loader_variables(parser, arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A log may hold what the locale cannot write.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            status = _run(arguments)
            sys.stdout.flush()
        except (CommandError, LogError) as error:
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
    return status


def _discard_output() -> None:
    """Python flushes standard output again on exit, which would fail and print a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(arguments: argparse.Namespace) -> int:
    """Run the subcommand. Slow imports are made here, so that `main` catches a Ctrl-C in them."""
    if arguments.command == "run":
        run_script(arguments.words, is_module=arguments.is_module)
    if arguments.command == "runs":
        from steadyloader._cli.runs import show_runs

        show_runs(log_path(arguments.path))
        return 0

    from rich.console import Console

    from steadyloader._cli.logs import show_logs
    from steadyloader._cli.report.command import show_report
    from steadyloader._cli.top import show_top

    class Terminal(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # rich would exit with status 1, not PIPE_CLOSED.

    console = Terminal(markup=False, emoji=False, highlight=False)
    if arguments.command == "report":
        problems = show_report(arguments.path, console, arguments.html, as_json=arguments.json)
        return PROBLEM_FOUND if problems and arguments.check else 0
    with LogReader(arguments.path) as reader:
        if arguments.command == "top":
            show_top(reader, console, arguments.rank)
        else:
            show_logs(reader, console, arguments)
    return 0
