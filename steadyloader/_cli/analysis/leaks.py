"""Does anything leak, how fast, and in which process?"""

import bisect
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from steadyloader._cli.analysis.faults import source_line
from steadyloader._cli.analysis.findings import Finding, Level, on_ranks, whose
from steadyloader._cli.analysis.history import History, Trace
from steadyloader._cli.words import clipped, count, figure, listing, sentence
from steadyloader._leaks.trend import MIN_SAMPLES, Shape, Trend, judge, settling
from steadyloader._log.schema import IncidentRecord
from steadyloader._log.text import at_line, size_text

MAX_STEP_BATCHES = 3  # Growth within this many batches is a step, and gives no rate.
MIN_BATCHES = 50  # A process is judged only if its samples span this many batches.
# In a short run, a trainer may grow by a share of its heap while that settles (see `settling`).
# Memory beyond this size is taken to be the dataset, and adds nothing to the allowance.
MAX_SETTLING_HEAP = 1 << 30
MANY_LIVES = 5  # A worker counts as often replaced once this many processes have had its number.
_SHORT_LIVES = (
    "Workers with user code end with their epoch, and so does whatever they leak. They last with "
    "persistent_workers=True."
)

Key = tuple[str, str | None]  # role, loader


class Resource(NamedTuple):
    name: str  # also the name of its column in a Trace
    cause: str
    min_growth: float  # Less growth than this is noise from allocators and libraries.
    text: Callable[[float], str]
    culprit: str


def _descriptors_text(number: float) -> str:
    return f"{figure(number)} descriptor{'' if figure(number) == '1' else 's'}"


RESOURCES = (
    Resource(
        "memory", "memory_leak", 16 << 20, size_text, "a list, dict or cache that only ever grows"
    ),
    Resource(
        "descriptors", "descriptor_leak", 8, _descriptors_text, "a file or socket that stays open"
    ),
)


@dataclass
class RoleTrends:
    """Processes that run the same code: one role of one loader, on every rank."""

    role: str
    loader: str | None
    trends: dict[Trace, Trend] = field(default_factory=dict)
    recycled: list[IncidentRecord] = field(default_factory=list)

    def having(self, *shapes: Shape) -> dict[Trace, Trend]:
        return {trace: trend for trace, trend in self.trends.items() if trend.shape in shapes}

    def name(self, ranks: list[int], distributed: bool) -> str:
        if self.loader is None:
            return f"the {self.role}{on_ranks(ranks, distributed)}"
        role = "workers" if self.role == "worker" else self.role
        return f"the {role} of {whose([(self.loader, rank) for rank in ranks], distributed)}"


def _trend(trace: Trace, resource: Resource) -> Trend:
    """Judge growth against the batch count. Of samples with the same count, the last is used."""
    amounts = dict(zip(trace.batches, getattr(trace, resource.name), strict=True))
    points = sorted(point for point in amounts.items() if point[0] > 0)
    if not points or points[-1][0] - points[0][0] < MIN_BATCHES:
        return Trend(Shape.UNKNOWN)
    least = resource.min_growth
    if (trace.role, resource.name) == ("trainer", "memory"):
        heap = min(min(trace.memory), MAX_SETTLING_HEAP)
        least += settling(heap, trace.times[-1] - trace.times[0])
    return judge(points, least)


def find_leaks(history: History) -> list[Finding]:
    findings: list[Finding] = []
    reported, judged, everyone = set(), set(), []
    for resource in RESOURCES:
        for key, group in _by_role(history, resource).items():
            everyone.append(key)
            if finding := _finding(group, resource, history):
                findings.append(finding)
                reported.add(key)
            elif group.having(Shape.LEVEL):
                judged.add(key)
    findings.sort(key=lambda finding: finding.level is not Level.PROBLEM)
    # The supervisor and the template run no user code, and are named only when they leak.
    names = {
        (role, loader): "the trainer" if loader is None else f"the workers of {clipped(loader)}"
        for role, loader in everyone
        if role in ("trainer", "worker") and (role, loader) not in reported
    }
    if level := [name for key, name in names.items() if key in judged]:
        findings.append(
            Finding(
                Level.FINE,
                f"No leak in {listing(level)}.",
                ["After warm-up, neither memory nor descriptors kept growing."],
            )
        )
    if (unknown := [name for key, name in names.items() if key not in judged]) or not findings:
        findings.append(
            Finding(
                Level.NOTE,
                f"Too little data to judge {listing(unknown) or 'any process'}.",
                [
                    f"That takes {MIN_SAMPLES} samples of a process at work, over at least "
                    f"{MIN_BATCHES} batches.",
                    *[_SHORT_LIVES] * bool(_often_replaced(history) - judged - reported),
                ],
            )
        )
    return findings


def _often_replaced(history: History) -> set[Key]:
    workers = (trace for trace in history.traces.values() if trace.role == "worker")
    lives = Counter((trace.loader, trace.rank, trace.worker) for trace in workers)
    return {("worker", loader) for (loader, _, _), number in lives.items() if number >= MANY_LIVES}


def _by_role(history: History, resource: Resource) -> dict[Key, RoleTrends]:
    traces: dict[Key, list[Trace]] = defaultdict(list)
    recycled: dict[Key, list[IncidentRecord]] = defaultdict(list)
    for trace in history.traces.values():
        traces[trace.role, trace.loader].append(trace)
    for incident in history.incidents:
        if incident.cause == resource.cause:
            recycled["worker", incident.title].append(incident)
    return {
        key: RoleTrends(
            *key,
            {trace: _trend(trace, resource) for trace in traces[key]},
            recycled[key],
        )
        for key in dict.fromkeys([*traces, *recycled])
    }


def _finding(group: RoleTrends, resource: Resource, history: History) -> Finding | None:
    distributed = history.distributed
    searches = [i for i in history.incidents if i.cause == "leak_found"]
    if group.role == "worker":
        searches = [i for i in searches if i.title == group.loader and i.worker is not None]
    else:
        searches = [i for i in searches if i.worker is None and group.role == "trainer"]
    found = searches[-1] if searches else None
    leaking, uneven = group.having(Shape.LEAK), group.having(Shape.UNEVEN)
    stepped = {(trace.rank, trace.pid) for trace in group.having(Shape.UNEVEN, Shape.LEVEL)}
    # The supervisor recycles any worker that outgrows its limit. Only gradual growth is a leak.
    rates = [
        incident.growth / incident.batches
        for incident in group.recycled
        if incident.growth
        and incident.batches
        and incident.batches > MAX_STEP_BATCHES
        and (leaking or (incident.rank, incident.pid) not in stepped)
    ]
    ranks = [incident.rank for incident in group.recycled]
    details = [_recycling(group.recycled)] if group.recycled else []
    if found and not rates:  # A leak search saw repeated growth, so it was no single step.
        rates = [i.growth / i.batches for i in group.recycled if i.growth and i.batches]
    if rates or leaking:
        rate = statistics.median(rates or [trend.rate for trend in leaking.values()])
        who = group.name(ranks + [trace.rank for trace in leaking], distributed)
        verb = "leak" if group.role == "worker" else "leaks"
        if leaking:
            details.append(_evidence(leaking, resource))
        if found:
            details += _where_it_grows(found)
        else:
            details.append(_advice(group.role, resource, history))
        headline = f"{who} {verb} {resource.name}: {resource.text(rate)} a batch"
        return Finding(Level.PROBLEM, sentence(headline), details, example=found)
    if group.recycled:
        who = group.name(ranks, distributed)
        advice = (
            "That was no steady growth. If a cache or a one-off allocation needs the room, raise "
            "Watchdog(max_memory_growth=...)."
        )
        details += [advice] if resource.name == "memory" else []
        return Finding(Level.NOTE, sentence(f"{who} outgrew the limit on {resource.name}"), details)
    if found and resource.name == "memory" and not group.having(Shape.LEVEL):
        who = group.name([found.rank], distributed)
        details = [*_where_it_grows(found), "That is a leak, unless it is a cache that levels off."]
        return Finding(
            Level.NOTE, sentence(f"{who} grew from batch to batch"), details, example=found
        )
    if uneven:
        trend = max(uneven.values(), key=lambda trend: trend.growth)
        who = group.name([trace.rank for trace in uneven], distributed)
        return Finding(
            Level.NOTE,
            sentence(f"{who} gained {resource.text(trend.growth)} after warm-up, but not steadily"),
            [
                f"Over {count(trend.span, 'batch')} it came in steps or slowed down, as when a "
                "cache fills. The plots of --html show its shape."
            ],
        )
    return None


def _where_it_grows(found: IncidentRecord) -> list[str]:
    return [sentence(clipped(found.detail + at_line(found.where), 600)), *source_line(found)]


def _recycling(incidents: list[IncidentRecord]) -> str:
    story = clipped(incidents[-1].detail) or "grew past the limit"
    if len(incidents) == 1:
        return f"One worker was recycled, after it {story}."
    return f"{len(incidents):,} workers were recycled, the last after it {story}."


def _evidence(leaking: dict[Trace, Trend], resource: Resource) -> str:
    trace, trend = max(leaking.items(), key=lambda pair: pair[1].growth)
    began = bisect.bisect_left(trace.batches, trace.batches[-1] - trend.span)
    seconds = trace.times[-1] - trace.times[min(began, len(trace.times) - 1)]
    hourly = f", or {resource.text(trend.growth * 3600 / seconds)} an hour" if seconds > 0 else ""
    who = trace.role if trace.worker is None else f"worker {trace.worker}"
    others = f" {len(leaking) - 1:,} more grew likewise." if len(leaking) > 1 else ""
    return (
        f"After warm-up, pid {trace.pid} ({who}) steadily gained {resource.text(trend.growth)} "
        f"over {count(trend.span, 'batch')}{hourly}, and reached "
        f"{resource.text(getattr(trace, resource.name)[-1])}.{others}"
    )


def _advice(role: str, resource: Resource, history: History) -> str:
    if role == "worker":
        return f"Look in the transform, or a sampler of your own, for {resource.culprit}."
    if role != "trainer":
        return "None of your code runs there, so please report this as a bug in SteadyLoader."
    kept = ", such as of batches or of losses without .item()" if resource.name == "memory" else ""
    places = "the training loop"
    if any(incident.cause == "unsupervised" for incident in history.incidents):
        places = (
            "the transform or other code that runs there (see Trainer), and in the training loop,"
        )
    return f"Nothing recycles the trainer. Look in {places} for {resource.culprit}{kept}."
