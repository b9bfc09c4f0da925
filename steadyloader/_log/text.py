"""Sizes and untrusted text in plain words. Keep imports light: the supervisor loads this."""


def printable(text: object) -> str:
    """Escape newlines, terminal codes and whatever else does not print as itself."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(size) < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def short_line(where: str) -> str:
    return where.rpartition("/")[2]


def at_line(where: str | None, source: str | None = None) -> str:
    """Return the end of a sentence, such as " at train.py:57 in add_features: `rows = f(ids)`"."""
    return (f" at {short_line(where)}" if where else "") + (f": `{source}`" if source else "")
