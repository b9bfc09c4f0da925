"""Where the trainer itself stood still, and what ran in it without supervision."""

from steadyloader._cli.analysis.causes import Kind
from steadyloader._cli.analysis.ending import RunState, state_of
from steadyloader._cli.analysis.faults import groups_of, source_line, when_and_where
from steadyloader._cli.analysis.findings import Finding, Level, whose
from steadyloader._cli.analysis.history import History
from steadyloader._cli.words import clipped, count, duration, sentence
from steadyloader._log.text import short_line

_ADVICE = {
    "loader_stall": "No worker can take over what runs in the trainer.",
    "trainer_stall": "No loader was at fault. In a distributed job, look for the rank that is "
    "elsewhere: the others wait for it.",
}
_GIL = ["The call there held the GIL, so no other Python thread could run."]


def find_stalls(history: History, now: float) -> list[Finding]:
    findings = []
    for group in groups_of(history, Kind.STALL, lambda i: (i.cause, i.where)):
        first, lasted = group[0], [history.stall_of(incident) for incident in group]
        who = "The loader" if first.cause == "loader_stall" else "The training loop"
        place = f"at {clipped(short_line(first.where))}" if first.where else "at no known line"
        longest = duration(max(stall.seconds for stall in lasted))
        if all(stall.has_ended for stall in lasted):
            level, fate = Level.NOTE, f"It went on after about {longest}"
            fate += f" at most, {count(len(group), 'time')}." if len(group) > 1 else "."
        elif any(incident.action == "aborted" for incident in group):
            level, fate = Level.PROBLEM, f"After {longest}, on_stall ended the trainer."
        elif all(
            state_of(history.trainers[i.rank], history.incidents, now) is RunState.CLEAN
            for i in group
        ):
            level, fate = Level.NOTE, f"The script went on to its end, within {longest}."
        else:
            level, fate = Level.PROBLEM, f"No batch followed, in the {longest} until the log ends."
        details = [
            fate,
            *_GIL * ("GIL" in first.detail),
            when_and_where(history, group),
            *source_line(first),
            _ADVICE[first.cause],
        ]
        findings.append(Finding(level, f"{who} was stuck {place}.", details, example=first))
    return sorted(findings, key=lambda finding: finding.level is not Level.PROBLEM)


def find_unsupervised(history: History) -> list[Finding]:
    return [
        Finding(
            Level.NOTE,
            sentence(clipped(group[0].detail, 400)),
            [f"That is so for {whose([(i.title, i.rank) for i in group], history.distributed)}."],
        )
        for group in groups_of(history, Kind.UNSUPERVISED, lambda incident: incident.detail)
    ]
