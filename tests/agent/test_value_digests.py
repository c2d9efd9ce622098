"""A digest changes with every bit, type and shape of a value, and with nothing else."""

import numpy as np
import pytest

from tfleak.agent.trials.value_digests import digest

ARRAY = np.arange(12, dtype="float32").reshape(3, 4)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (ARRAY, np.nextafter(ARRAY, 99, where=ARRAY == 11, out=ARRAY.copy())),
        (ARRAY, ARRAY.reshape(4, 3)),
        (ARRAY, ARRAY.view("int32")),
        (np.float32(0.0), np.float32(-0.0)),
        (np.array([b"ab", b"c"], object), np.array([b"a", b"bc"], object)),
        ({"x": 1, "y": 2}, {"x": 2, "y": 1}),
        (np.zeros((0, 3)), np.zeros((0, 4))),
    ],
)
def test_different_values_have_different_digests(one, other):
    assert digest(one) != digest(other)


def test_a_view_a_copy_and_a_reordered_dict_have_one_digest():
    view = ARRAY[:, ::2]
    assert digest({"x": view, "y": 1}) == digest({"y": 1, "x": view.copy()})


def test_a_value_without_data_has_no_digest():
    assert digest([None, object(), {}]) is None
