"""The arbiter chooses among the rules' explanations, whatever order the rules come in."""

from itertools import permutations

from madeup import Job

from tfleak.analysis.diagnose import diagnose
from tfleak.analysis.rules import RULES
from tfleak.analysis.rules.python.data_in_use import made_once
from tfleak.analysis.rules.rule import Explanation, Rule, Strength
from tfleak.analysis.rules.unexplained import UNEXPLAINED
from tfleak.report import Kind


def rule_for_lines(kind, strength, supersedes=(), doubt=None):
    """Return a rule that explains every line's account, with the fallback rule's text."""

    def explain(case):
        if not case.account.line:
            return None
        describe = UNEXPLAINED.explain(case).describe if kind else None
        return Explanation(strength, describe, doubt=doubt)

    return Rule(kind, "", "", explain, supersedes)


def answer_for_a_growing_line(*rules):
    """Return the first finding's kind, or else the verdict, which no order of rules may change."""
    job = Job()
    line = job.line(20)
    for step in range(30):
        job.step(holding={line: 2 * step})
    recording = job.recording()
    reports = [diagnose(recording, rules=order) for order in permutations([*rules, made_once])]
    [answer] = {
        report.findings[0].kind if report.findings else report.verdict for report in reports
    }
    return answer


def test_the_stronger_evidence_wins():
    weak = rule_for_lines(Kind.RETRACING, Strength.ALONGSIDE)
    strong = rule_for_lines(Kind.KERAS_MODELS, Strength.SEEN)
    assert answer_for_a_growing_line(weak, strong) is Kind.KERAS_MODELS


def test_a_cause_supersedes_its_side_effect_however_strong_that_is():
    cause = rule_for_lines(Kind.KERAS_MODELS, Strength.ALONGSIDE, supersedes=[Kind.RETRACING])
    side_effect = rule_for_lines(Kind.RETRACING, Strength.FLAW)
    assert answer_for_a_growing_line(cause, side_effect) is Kind.KERAS_MODELS


def test_a_rule_that_does_not_apply_supersedes_nothing():
    cause = Rule(Kind.KERAS_MODELS, "", "", lambda case: None, supersedes=[Kind.RETRACING])
    side_effect = rule_for_lines(Kind.RETRACING, Strength.FLAW)
    assert answer_for_a_growing_line(cause, side_effect) is Kind.RETRACING


def test_a_tie_goes_to_a_fault_and_then_to_data_in_use():
    fault = rule_for_lines(Kind.RETRACING, Strength.SEEN)
    data = rule_for_lines(None, Strength.SEEN)
    doubt = rule_for_lines(None, Strength.SEEN, doubt="It may be either.")
    assert answer_for_a_growing_line(fault, data, doubt) is Kind.RETRACING
    assert answer_for_a_growing_line(data, doubt) == "healthy"


def test_every_tie_can_be_settled_by_name():
    assert len({(rule.kind, rule.name) for rule in RULES}) == len(RULES)
