"""Which keeper is named when several surveys disagree."""

import pytest
from madeup import Job
from support import MIB

from tfleak.recording.events import Keeper, Reference, Survey


def kept_by(sightings, searches=()):
    """Return the keeper named for a line that gains 4 MiB in each step after the third.

    `sightings` maps a step to the expression, scope and MiB of the keeper that a survey saw then.
    At the steps in `searches`, a search of the whole heap finds nothing.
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
        if step in searches:
            job.counts.append(Survey(True, searched=[line]))
        job.step(holding={line: 4 * max(step - 2, 0)})
    [finding] = job.report().findings
    return finding.kept_by


@pytest.mark.parametrize("scope", ["native", "local"])
@pytest.mark.parametrize(("step", "mib"), [(1, 0.05), (4, 8)])
def test_a_temporary_in_an_early_survey_loses_to_the_list_of_a_later_one(scope, step, mib):
    assert kept_by({step: ("tuple", scope, mib), 20: ("outputs", "local", 68)}) == "outputs"


def test_a_temporary_with_no_name_is_not_the_keeper_even_if_there_is_no_other():
    assert kept_by({4: ("tuple[0]", "native", 8)}) is None


@pytest.mark.parametrize("scope", ["library", "local"])
def test_a_keeper_that_a_later_search_did_not_find_is_not_named(scope):
    assert kept_by({4: ("batch", scope, 8)}, searches=[20]) is None


def test_a_keeper_that_was_seen_once_is_named_if_no_other_explains_the_line():
    small = {22: ("recent", "local", 1), 32: ("recent", "local", 2)}
    assert kept_by({12: ("registry", "library", 40), **small}) == "registry"


def test_a_small_keeper_is_not_named_because_a_survey_came_after_the_memory_was_freed():
    job = Job()
    line = job.line(7, "session.run(initializer)")
    keeper_id = job.new_id()
    for step in range(43):
        if step in (10, 20, 42):
            size = 1000 * step
            reference = Reference("train", "global")
            keeper = Keeper(keeper_id, reference, "object", size, {str(line): size})
            job.counts += [Survey(True), keeper]
        if step < 40:
            job.step(holding={line: 4 * step})
        else:
            job.sample(0, holding={line: 0})
    [finding] = job.report().findings
    assert finding.kept_by is None
