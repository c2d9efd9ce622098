"""Keepers and peaks are completed outside the job, from the agent's raw facts."""

import json

import pytest
from madeup import frame
from support import MIB, script, watch

from tfleak.recording import events as e
from tfleak.recording import thinning
from tfleak.recording.events import raw
from tfleak.recording.reader import read_recording
from tfleak.recording.streams import Recording, Stream
from tfleak.recording.writer import encode
from tfleak.resolve.pipeline import resolve

TRIMMED_AT_MODULE_LEVEL = """\
import settings, tfleak
frames, token = [], "hunter2"
for step in range(30):
    tfleak.step()
    frames.append(bytearray(1 << 20))
    if len(frames) > 2 * settings.LIMITS["frames"]:
        del frames[0]
"""


TRIMMED_IN_A_DECORATED_METHOD = """\
import functools
MOST, frames = 400, []
class Replay:
    @staticmethod
    @functools.lru_cache(maxsize=0)
    def add():
        frames.append(bytearray(1 << 20))
        if len(frames) > MOST:
            del frames[0]
"""


def test_a_limit_is_read_in_a_decorated_method_that_is_not_running(tmp_path):
    script(tmp_path, TRIMMED_IN_A_DECORATED_METHOD, "replay.py")
    text = "import replay, tfleak\nfor _ in range(30):\n  tfleak.step()\n  replay.Replay.add()\n"
    watched = watch(tmp_path, script(tmp_path, text))
    recording = resolve(read_recording(str(watched.folder / "recording")))
    assert {limit.capacity for limit in recording.all(e.Container)} == {400}


def test_a_limit_in_another_module_is_read_at_each_survey_and_at_exit(tmp_path):
    script(tmp_path, 'LIMITS = {"frames": 200}\n', "settings.py")
    watched = watch(tmp_path, script(tmp_path, TRIMMED_AT_MODULE_LEVEL))
    recording = read_recording(str(watched.folder / "recording"))
    assert b"hunter2" not in encode(*recording.all(raw.KeeperFacts))
    resolve(recording)
    keepers, limits = recording.all(e.Keeper), recording.all(e.Container)
    assert keepers[-1].items == 30 and len(limits) == len(keepers)
    assert {store.line for keeper in keepers for store in keeper.stores} == {5}
    assert {(limit.capacity, limit.trimmed_at.line) for limit in limits} == {(400, 6)}


def resolved(*events):
    return resolve(Recording([Stream(e.Opened(2, "agent", 2, 1, 0.0), list(events))]))


def tallies(*live, **more):
    """Return Tallies in which place 0 calls a graph with a layer `dense`, made at place 1."""
    return raw.Tallies(
        "GPU:0",
        sum(tally.bytes for tally in live),
        list(live),
        uses_xla=bool(more.get("xla_plans")),
        graphs=[[raw.TracedOps(["model/dense/MatMul", "model/dense"], None, "dense", 1)]],
        callers=[raw.GraphCaller(0, [0])],
        places=[frame(20), frame(7)],
        **more,
    )


def parts_of(*live, **more):
    peak = resolved(e.Peak("GPU:0", 3, [], []), tallies(*live, **more)).last(e.Peak)
    return [(p.role, p.bytes // MIB, p.layer, peak.frames[p.frame].line) for p in peak.parts]


def tensor(op, count=1, **more):
    return raw.Tally(count * MIB, MIB, op, [512, 512], "float32", caller=0, **more)


@pytest.mark.parametrize(
    ("op", "role", "layer", "line"),
    [
        ("model/dense/MatMul", "activations", "dense", 7),
        ("StatefulPartitionedCall/model/dense/MatMul-0-Transpose", "activations", "dense", 7),
        ("gradient_tape/model/dense/MatMul/MatMul_1", "gradients", "dense", 7),
        ("IteratorGetNext", "input", None, 20),
        ("Fill", "other", None, 20),
    ],
)
def test_a_tensor_is_named_by_the_op_that_was_traced(op, role, layer, line):
    assert parts_of(tensor(op)) == [(role, 1, layer, line)]


@pytest.mark.parametrize(("is_doubtful", "weights"), [(None, 3), (True, 2)])
def test_variables_claim_the_likeliest_tensors_first(is_doubtful, weights):
    variables = raw.VariableTally(
        3, "weights", MIB, [512, 512], "float32", "dense", 1, 0, is_doubtful
    )
    live = tensor("model/dense/MatMul", 10), tensor("Mul", 2, purpose="initial-value")
    assert parts_of(*live, variables=[variables]) == [
        ("activations", 12 - weights, "dense", 7),
        ("weights", weights, "dense", 7),
    ]


def test_xlas_block_is_split_by_its_plan():
    plan = (
        "preallocated temp allocation:    5.00MiB\nPeak buffers:"
        '\n\tBuffer 1:\n\t\tOperator: op_name="model/dense/MatMul"\n\t\tShape: f32[1024,1024]'
    )
    block = raw.Tally(5 * MIB, 5 * MIB, "StatefulPartitionedCall", caller=0)
    assert parts_of(block, xla_plans=[plan]) == [
        ("activations", 4, "dense", 7),
        ("workspace", 1, None, 20),
    ]


def test_a_peak_that_a_kill_cut_off_from_its_tallies_is_dropped():
    first, second = e.Peak("GPU:0", 3, [], []), e.Peak("GPU:0", 9, [], [])
    assert resolved(first, tallies(tensor("Fill")), second).all(e.Peak) == [first]


def test_thinning_keeps_the_tallies_of_the_last_peak_and_the_last_shortage():
    events = [e.Opened(2, "agent", 2, 1, 0.0)]
    for step in (1, 2, 3):
        live = tensor("Fill", step)
        events.append(e.Sample(step, step, 0))
        events += [e.Shortage("GPU:0", MIB, 0, None, None, {}), tallies(live, request=live)]
        events += [e.Peak("GPU:0", step, [], []), tallies(live)]
    kept = map(json.loads, thinning.thinned(encode(*events).splitlines(), MIB).splitlines())
    found = [(event["event"], event.get("bytes")) for event in kept if "device" in event]
    last = ("Tallies", 3 * MIB)
    assert found == [("Shortage", None)] * 3 + [last, ("Peak", None), last]
