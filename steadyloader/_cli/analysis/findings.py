"""The shape of a diagnosis, which the terminal and the page both show."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from steadyloader._cli.words import clipped, count, listing, numbered
from steadyloader._log.schema import LocatedRecord

MAX_FINDINGS = 6  # in a section


class Level(Enum):
    FINE = "fine"
    NOTE = "note"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    level: Level
    headline: str
    details: list[str] = field(default_factory=list)
    code: list[str] = field(default_factory=list)  # lines for the user to copy, so never wrapped
    example: LocatedRecord | None = None  # a record whose stacks illustrate the finding


@dataclass(frozen=True)
class Diagnosis:
    title: str
    facts: list[str]
    loaders: list[tuple[str, str, str]]  # name, description, counts
    sections: dict[str, list[Finding]]

    @property
    def problems(self) -> int:
        return sum(
            f.level is Level.PROBLEM for findings in self.sections.values() for f in findings
        )


def bounded(findings: list[Finding]) -> list[Finding]:
    """Keep the first MAX_FINDINGS, and count the rest. The caller sorts them by importance."""
    if len(findings) <= MAX_FINDINGS:
        return findings
    rest = count(len(findings) - MAX_FINDINGS, "more finding")
    advice = "Give the file of one rank to see its own, or list them with `steadyloader logs`."
    return [*findings[:MAX_FINDINGS], Finding(Level.NOTE, f"And {rest} of this kind.", [advice])]


def whose(origins: Iterable[tuple[str, int]], distributed: bool) -> str:
    """Name (loader, rank) pairs, such as "loader 1 on ranks 0 and 3"."""
    names, ranks = zip(*origins, strict=True)
    return clipped(listing(names)) + on_ranks(ranks, distributed)


def on_ranks(ranks: Iterable[int], distributed: bool) -> str:
    return f" on {numbered('rank', ranks)}" if distributed else ""
