"""Which keeper is named when several surveys disagree."""

import pytest
from madeup import Job
from support import MIB

from tfleak.recording.events import Keeper, Reference, Survey


def kept_by(sightings):
    """Return the keeper named for a line that gains 4 MiB in each step after the third.

    `sightings` maps a step to the expression, scope and MiB of the keeper that a survey saw then.
    """
    job = Job()
    line = job.line(7, "output = strategy.run(train)")
    ids = {}
    for step in range(40):
        if step in sightings:
            expression, scope, mib = sightings[step]
            size = int(mib * MIB)
            keeper_id = ids.setdefault(expression, job.new_id())
            reference = Reference(expression, scope)
            keeper = Keeper(keeper_id, reference, "list", size, {str(line): size}, items=step + 1)
            job.counts += [Survey(True), keeper]
        job.step(holding={line: 4 * max(step - 2, 0)})
    [finding] = job.report().findings
    return finding.kept_by


@pytest.mark.parametrize("scope", ["native", "local"])
@pytest.mark.parametrize(("step", "mib"), [(1, 0.05), (4, 8)])
def test_a_temporary_in_an_early_survey_loses_to_the_list_of_a_later_one(scope, step, mib):
    assert kept_by({step: ("tuple", scope, mib), 20: ("outputs", "local", 68)}) == "outputs"


def test_a_keeper_that_was_seen_once_is_named_if_no_other_explains_the_line():
    small = {22: ("recent", "local", 1), 32: ("recent", "local", 2)}
    assert kept_by({12: ("registry", "library", 40), **small}) == "registry"
