"""Keras 3's steps are counted on JAX and PyTorch, whatever feeds them."""

import pytest
from archives import report_of


@pytest.mark.parametrize(
    "name", ["jax_arrays_keeps", "jax_dataset", "torch_arrays", "torch_generator"]
)
def test_each_batch_of_fit_evaluate_and_predict_is_one_step(name):
    report = report_of(name)
    assert report.run.steps == 80 + 10 + 10
    assert report.environment["keras backend"] == name.partition("_")[0]
    assert ("tensorflow" in report.environment) == ("arrays" not in name)
