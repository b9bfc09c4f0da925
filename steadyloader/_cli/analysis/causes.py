"""Groups the causes of incidents into the report's kinds. A cause not listed here is `OTHER`."""

from enum import Enum

from steadyloader._log.schema import IncidentRecord


class Kind(Enum):
    HANG = "hang"
    CRASH = "crash"
    FAILURE = "failure"
    LEAK = "leak"
    SLOW = "slow"
    OUTAGE = "outage"
    STALL = "stall"
    UNSUPERVISED = "unsupervised"
    OTHER = "other"


_CAUSES = {
    Kind.HANG: ("hang", "silent", "start_hang"),
    Kind.CRASH: ("crash", "runaway", "exhausted", "start_failed"),
    Kind.FAILURE: ("exception", "batch_failed", "pool_failed"),
    Kind.LEAK: ("memory_leak", "descriptor_leak", "leak_found"),
    Kind.SLOW: ("slow",),
    Kind.OUTAGE: ("outage",),
    Kind.STALL: ("loader_stall", "trainer_stall"),
    Kind.UNSUPERVISED: ("unsupervised",),
}
_KINDS = {cause: kind for kind, causes in _CAUSES.items() for cause in causes}
_STYLES = {Kind.LEAK: "yellow", Kind.SLOW: "dim", Kind.UNSUPERVISED: "dim", Kind.OTHER: "yellow"}
_STYLES[Kind.OUTAGE] = "yellow"


def kind_of(incident: IncidentRecord) -> Kind:
    return _KINDS.get(incident.cause, Kind.OTHER)


def style_of(incident: IncidentRecord) -> str:
    return _STYLES.get(kind_of(incident), "bold red")
