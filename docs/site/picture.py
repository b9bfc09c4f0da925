"""Draws the README's picture: the start of the report on the log among the tests' fixtures."""

import io
import os
import re
from pathlib import Path

from rich.console import Console
from rich.text import Text

from steadyloader._cli.report.command import show_report
from steadyloader._log.reader import LogReader

os.chdir(Path(__file__).parents[2])
whole = Console(file=(printed := io.StringIO()), force_terminal=True, width=100)
with LogReader("tests/fixtures/log-v1.jsonl") as reader:
    show_report(reader, whole, None, as_json=False)
sections = printed.getvalue().split("\n\n")
shown = [text for text in sections if re.match(r"\S*(Hangs|Crashes|Leaks) ", text)]
screen = Console(file=io.StringIO(), record=True, width=100)
screen.print(Text.from_ansi("\n\n".join(shown)))
picture = screen.export_svg(title="steadyloader report", unique_id="report")
# Without its web fonts, the picture loads nothing.
Path("docs/report.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))
