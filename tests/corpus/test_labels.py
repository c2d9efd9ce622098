"""Each real recording gets the answer that labels.toml has worked out from its job's source."""

import sys
from dataclasses import dataclass
from pathlib import Path

import archives
import pytest

from tfleak.report import Kind, Verdict

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it there


@dataclass(frozen=True)
class ExpectedFinding:
    verdict: Verdict
    kind: Kind
    line: str | None = None
    kept_by: str | None = None
    ranks: list[int] | None = None

    def matches(self, finding):
        line = finding.source.partition("  #")[0] if finding.source else None
        if self.kept_by is not None and self.kept_by != finding.kept_by:
            return False
        if self.ranks is not None and self.ranks != finding.ranks:
            return False
        return (self.verdict, self.kind, self.line) == (finding.verdict, finding.kind, line)


@dataclass(frozen=True)
class Label:
    why: str
    verdict: Verdict
    findings: list[ExpectedFinding]
    trials: dict[str, str]
    known_miss: str | None


def parse_finding(verdict, kind, **optional):
    return ExpectedFinding(Verdict(verdict), Kind(kind), **optional)


def parse_label(why, verdict, also=(), trials=(), known_miss=None, **first_finding):
    """Build a Label from one table of labels.toml. An unknown key or word raises an error."""
    findings = []
    if first_finding:
        findings.append(parse_finding(verdict, **first_finding))
    findings += [parse_finding(**table) for table in also]
    return Label(why, Verdict(verdict), findings, dict(trials), known_miss)


TABLES = tomllib.loads(Path(__file__).with_name("labels.toml").read_text())
LABELS = {name: parse_label(**table) for name, table in TABLES.items()}


def labelled_names():
    """Yield each label's name as a test parameter, with a strict xfail for a known miss."""
    for name, label in LABELS.items():
        if label.known_miss:
            miss = pytest.mark.xfail(reason=label.known_miss, raises=AssertionError, strict=True)
            yield pytest.param(name, marks=miss)
        else:
            yield name


def test_every_recording_has_a_label():
    assert sorted(LABELS) == archives.REPORTS


@pytest.mark.parametrize("name", list(labelled_names()))
def test_the_answer_is_the_labelled_one(name):
    label, report = LABELS[name], archives.report_of(name)
    found = [(f.verdict, f.kind, f.source, f.kept_by, f.ranks) for f in report.findings]
    message = f"{label.why}\nExpected {label.verdict}: {label.findings}\nFound: {found}"

    assert report.verdict == label.verdict, message
    assert bool(report.findings) == bool(label.findings), message
    if label.findings:
        assert label.findings[0].matches(report.findings[0]), message
    for expected in label.findings[1:]:
        assert any(expected.matches(finding) for finding in report.findings[1:]), message
    # A job's source does not show every buffer or allocator cache, but it does show every leak.
    leaks = [finding for finding in report.findings if finding.verdict == "leak"]
    assert len(leaks) == sum(expected.verdict == "leak" for expected in label.findings), message
    assert {trial.change: trial.outcome for trial in report.trials} == label.trials
