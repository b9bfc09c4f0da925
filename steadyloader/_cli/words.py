"""Counts, times and lists as a person would write them."""

from collections.abc import Iterable
from datetime import datetime

from steadyloader._log.schema import CountsRecord, RunRecord


def count(number: float, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith(("tch", "sh")) else "s"
    return f"{number:,.0f} {noun}{ending}"


def figure(number: float) -> str:
    """About three significant digits, without an exponent."""
    return f"{number:,.0f}" if number >= 100 or number < 1e-4 else f"{number:.3g}"


def percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f} s"
    whole = round(seconds)
    if whole < 120:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60} min {whole % 60} s".removesuffix(" 0 s")
    return f"{whole // 3600:,} h {whole % 3600 // 60} min".removesuffix(" 0 min")


def moment(time: float) -> str:
    """Format a Unix time in the local time zone of this machine."""
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"


def listing(items: Iterable[object], limit: int = 4) -> str:
    """Such as "a, b and c", with each item once, or "a, b, c, d and 9 more"."""
    names = [str(item) for item in dict.fromkeys(items)]
    if len(names) > limit:
        names = [*names[:limit], f"{len(names) - limit:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 0, 1 and 5"."""
    distinct = sorted(set(numbers))
    return f"{noun}{'s' if len(distinct) > 1 else ''} {listing(distinct, limit=8)}"


def clipped(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def trainer_text(header: RunRecord) -> str:
    pid = f", pid {header.pid}" if header.pid else ""
    return f"{header.program or 'a program'}{pid}{f' on {header.host}' if header.host else ''}"


def counts_text(counts: CountsRecord) -> str:
    phrases = [count(counts.batches or 0, "batch")]
    if counts.epoch is not None:
        phrases[0] += f" in {count(counts.epoch + 1, 'epoch')}"
    if counts.skipped:
        phrases.append(f"{counts.skipped:,} skipped")
    if counts.restarts:
        phrases.append(count(counts.restarts, "restart"))
    if counts.retries:
        phrases.append(f"{counts.retries:,} retried")
    if counts.hedges:
        phrases.append(f"{counts.hedges:,} hedged")
    return ", ".join(phrases)
