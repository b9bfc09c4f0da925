"""How a command tells its user that something is amiss."""

import sys

from steadyloader._cli.words import count
from steadyloader._log.reader import LogReader
from steadyloader._log.text import printable


class CommandError(Exception):
    """The command cannot go on. The message is all that the user sees."""


def tell(message: object) -> None:
    sys.stdout.flush()  # On a terminal, the message then appears after the output so far.
    print(f"steadyloader: {printable(message)}", file=sys.stderr)


def tell_of_skipped_lines(reader: LogReader) -> None:
    if reader.skipped:
        tell(f"skipped {count(reader.skipped, 'line')} that could not be read")
        reader.skipped = 0
