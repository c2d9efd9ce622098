"""The advice keeps the results on real TensorFlow, and the facts that it rests on are recorded."""

import json

import pytest
from support import line_of, slow, watch_job

from tfleak.recording import events as e
from tfleak.session import reports

pytestmark = pytest.mark.tensorflow
JOB = "advice.py"


@pytest.fixture(scope="module", params=["newest", slow("2.15")])
def watched(request, tmp_path_factory, python_for):
    return watch_job(tmp_path_factory.mktemp("advice"), JOB, python=python_for(request.param))


@pytest.fixture
def results(watched):
    return json.loads(watched.done.stdout.splitlines()[-1])


def test_a_shuffle_that_moves_with_its_cache_gives_the_same_epochs(results):
    first, second = results["original"]
    assert first != second and results["both moved"] == [first, second]
    assert results["shuffle moved"][0] == results["shuffle moved"][1]


def test_a_cache_before_the_shuffle_gives_what_the_endless_one_gave(results):
    assert results["cached first"] == results["endless"]
    assert results["endless"][:20] != results["endless"][20:40]


def test_a_model_trains_like_a_new_one_only_if_its_optimizer_is_reset_too(results):
    assert results["reset"] == results["fresh"]
    assert results["set_weights"] != pytest.approx(results["fresh"], rel=0.01)


def test_small_gradients_survive_recomputing_and_bfloat16_but_not_unscaled_float16(results):
    assert results["recompute"] < 1e-6
    assert results["mixed_bfloat16"] < 0.1 and results["mixed_float16"] > 0.9


def test_it_is_recorded_which_functions_are_random(watched):
    recording = reports.read(watched.folder)
    lines = {stage.id: stage.call.frames[0].line for stage in recording.all(e.Stage)}
    arguments = {lines[node.stage]: node.arguments for node in recording.all(e.Node)}
    expected = {"plain": 0, "random": 1, "unknown": None, "random filter": 1}
    assert {mark: arguments[line_of(JOB, mark)]["is_random"] for mark in expected} == expected


def test_the_layers_traits_are_recorded(watched):
    traits = reports.read(watched.folder).last(e.LayerTraits).traits
    assert traits == ["functional", "own-train-step", "random"]
