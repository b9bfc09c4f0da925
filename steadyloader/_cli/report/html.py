"""What the pages of `report --html` and of the soak share. A page loads and runs nothing."""

from collections.abc import Iterable
from html import escape

from steadyloader._log.text import printable

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
CSS = """
:root { color-scheme: light; --faint: #57606a; --rule: #d8dee4; }
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; max-width: 960px; margin: 0 auto;
  padding: 32px 20px; overflow-wrap: anywhere; }
h1 { font-size: 24px; margin: 0 0 4px; }
h2 { font-size: 19px; margin: 36px 0 10px; }
h3 { font-size: 15px; margin: 0; }
p { margin: 2px 0; }
header p, footer, small, summary, th { color: var(--faint); }
small { font-size: 13px; }
section { display: grid; grid-template-columns: 100px minmax(0, 1fr); padding: 10px 0;
  border-top: 1px solid var(--rule); }
.finding { border-left: 3px solid var(--level); padding-left: 12px; }
.finding + .finding { margin-top: 12px; }
.finding strong { color: var(--level); font-weight: 600; }
.finding p { font-size: 14px; }
.fine { --level: #1a7f37; } .note { --level: #9a6700; } .problem { --level: #cf222e; }
pre { font: 12.5px/1.5 ui-monospace, monospace; background: #f6f8fa; border-radius: 6px;
  padding: 8px 12px; margin: 6px 0; white-space: pre-wrap; }
mark { background: #fff1b8; }
summary { cursor: pointer; font-size: 14px; }
figure { margin: 0 0 14px; break-inside: avoid; overflow-x: auto; }
figure img { display: block; width: 100%; min-width: 640px; }
figcaption { display: flex; flex-wrap: wrap; gap: 0 12px; align-items: baseline; }
figcaption > small:first-of-type { margin-right: auto; }
figcaption i { display: inline-block; width: 14px; height: 3px; margin: 0 5px 3px 0; }
table { border-collapse: collapse; width: 100%; font-size: 13.5px; }
th, td { text-align: left; vertical-align: top; padding: 5px 14px 5px 0;
  border-top: 1px solid var(--rule); }
th, td:not(:last-child) { white-space: nowrap; }
td strong, h1 { color: var(--level); }
.figures :is(td, th):not(:first-child) { text-align: right; font-variant-numeric: tabular-nums; }
footer { margin-top: 32px; font-size: 13px; }
@media (max-width: 600px) {
  section { display: block; }
  th, td:not(:last-child) { white-space: normal; overflow-wrap: normal; }
}
"""


def text(value: object) -> str:
    """Return the value as text for a page, with markup and unprintable characters escaped."""
    return escape(printable(value))


def row(cells: Iterable[object], tag: str = "td") -> str:
    return "<tr>{}</tr>\n".format("".join(f"<{tag}>{text(cell)}</{tag}>" for cell in cells))


def whole_page(title: str, body: Iterable[str]) -> str:
    head = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        f"<title>{text(title)}</title><style>{CSS}</style></head><body>"
    )
    return "\n".join([head, *body, "</body></html>\n"])
