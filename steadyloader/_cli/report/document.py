"""The report as JSON, for programs. Any change but an addition needs a new VERSION."""

import json

from steadyloader._cli.analysis.findings import Diagnosis, Finding

VERSION = 1


def document(diagnoses: list[Diagnosis]) -> str:
    runs = [
        {
            "title": diagnosis.title,
            "facts": diagnosis.facts,
            "loaders": [
                {"name": name, "description": description, "counts": counts}
                for name, description, counts in diagnosis.loaders
            ],
            "findings": [
                _finding(section, finding)
                for section, findings in diagnosis.sections.items()
                for finding in findings
            ],
        }
        for diagnosis in diagnoses
    ]
    problems = sum(diagnosis.problems for diagnosis in diagnoses)
    return json.dumps({"version": VERSION, "problems": problems, "runs": runs}, indent=2)


def _finding(section: str, finding: Finding) -> dict[str, object]:
    example = finding.example
    return {
        "section": section.lower(),
        "level": finding.level.value,
        "headline": finding.headline,
        "details": finding.details + finding.code,
        "where": example and example.where,
        "source": example and example.source,
    }
