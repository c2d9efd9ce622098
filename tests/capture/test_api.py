"""A fix names only what the job's TensorFlow has. `make accuracy` runs this on every version."""

import json

import pytest
from support import ROOT, run

from tfleak.analysis.model.api import SPELLINGS, ApiNames

pytestmark = pytest.mark.tensorflow
ALWAYS = [
    "keras.backend.clear_session", "keras.Model.predict_on_batch", "tf.Variable", "tf.function",
    "tf.config.optimizer.set_jit", "tf.recompute_grad", "tf.train.Checkpoint", "tf.sigmoid",
    "tf.lookup.experimental.DenseHashTable",
]  # fmt: skip
BUILT = {path.parent.name.removeprefix("tf-") for path in ROOT.glob(".envs/tf-*/installed")}


@pytest.mark.parametrize("version", sorted({"newest", "2.15", "2.4", "1.15", *BUILT}))
def test_each_feature_is_spelled_as_this_version_has_it(python_for, version):
    asked = {feature: [*names.values()] for feature, names in SPELLINGS.items()}
    asked.update(always=ALWAYS, batches=[ApiNames(None, new).batches for new in (True, False)])
    done = run([python_for(version), ROOT / "tests/api_probe.py", json.dumps(asked)])
    number, has_keras_3, found = json.loads(done.stdout)
    api = ApiNames(number, has_keras_3)
    assert (found["always"], found["batches"][0]) == (ALWAYS, api.batches)
    assert not [f for f in SPELLINGS if api.name(f) not in (found[f] or [None])]
