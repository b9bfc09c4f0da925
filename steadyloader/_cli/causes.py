"""The kinds of incident that a reader tells apart. A cause from a later release is `OTHER`."""

from enum import Enum

from steadyloader._cli.records import Incident
from steadyloader._cli.words import clipped
from steadyloader._log.text import incident_line


class Kind(Enum):
    HANG = "hang"
    CRASH = "crash"
    FAILURE = "failure"
    LEAK = "leak"
    SLOW = "slow"
    OTHER = "other"


_CAUSES = {
    Kind.HANG: ("hang", "silent", "start_hang"),
    Kind.CRASH: ("crash", "runaway", "exhausted", "start_failed"),
    Kind.FAILURE: ("exception", "batch_failed", "pool_failed"),
    Kind.LEAK: ("memory_leak", "descriptor_leak"),
    Kind.SLOW: ("slow",),
}
_KINDS = {cause: kind for kind, causes in _CAUSES.items() for cause in causes}
_STYLES = {Kind.LEAK: "yellow", Kind.SLOW: "dim", Kind.OTHER: "yellow"}


def kind_of(incident: Incident) -> Kind:
    return _KINDS.get(incident.cause, Kind.OTHER)


def style_of(incident: Incident) -> str:
    return _STYLES.get(kind_of(incident), "bold red")


def story_of(incident: Incident, most: int | None = None) -> str:
    """The words that the trainer's logger used for it, in at `most` so many characters."""
    names = "worker", "batch", "epoch", "detail", "cause", "where", "action", "retried"
    line = incident_line({name: getattr(incident, name) for name in names})
    return line if most is None else clipped(line, most)
