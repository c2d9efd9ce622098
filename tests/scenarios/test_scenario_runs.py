"""Scenarios on real TensorFlow. `make scenarios` runs every one."""

import json

import pytest
from support import MIB, slow, tfleak

pytestmark = pytest.mark.tensorflow


def scenario(folder, python, *arguments):
    done = tfleak("scenario", "run", *arguments, "-o", folder, "--python", python)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def report(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize("version", [slow("newest"), slow("2.15"), "1.15"])
def test_one_variant_gets_its_whole_diagnosis(tmp_path, python_for, version):
    done = scenario(tmp_path, python_for(version), "reinit/rebuild")
    assert "LEAK" in done.stdout and "Fix:" in done.stdout
    found = report(tmp_path / "reinit")
    [leak] = [finding for finding in found["findings"] if finding["verdict"] == "leak"]
    assert (leak["kind"], leak["growth"]["per"]) == ("pipeline-rebuilt", "epoch")
    assert "make_initializable_iterator" in leak["source"] and "`images`" in leak["evidence"][0]
    assert 20 * MIB < leak["growth"]["bytes"] < 100 * MIB
    assert (found["run"]["steps"], found["run"]["epochs"]) == (240, 12)


def test_a_family_gives_a_table_and_a_lesson(tmp_path, python_for):
    done = scenario(tmp_path, python_for("newest"), "stale-samples")
    assert "[4/4] stale-samples/new-iterator" in done.stderr
    assert "128 stale samples arrived" in done.stdout
    assert "Traps found: 2 of 2. Remedies clean: 2 of 2." in done.stdout
    home = tmp_path / "stale-samples"
    assert "| no-injection | remedy | healthy |" in (home / "scenario.md").read_text()
    [fixed], [injected], [none] = (
        report(home / name)["in_flight"] for name in (".", "no-prefetch", "no-injection")
    )
    assert (fixed["records"], none["records"]) == (128, 0)
    assert injected["records"] >= 32 and injected["stages"][0]["added_by"] == "TensorFlow"


@pytest.mark.parametrize(
    ("name", "size", "stage", "mib"),
    [
        ("tensor-slices/arrays", "100M", "from_tensor_slices", 100),
        slow("cache-prefetch/cache-after-map", "0.8x", "cache", 120),
    ],
)
def test_the_size_scales_what_is_held(tmp_path, python_for, name, size, stage, mib):
    scenario(tmp_path, python_for("newest"), name, "--size", size)
    [found] = [f for f in report(tmp_path / name.partition("/")[0])["findings"] if f["stage"]]
    assert (found["stage"], found["method"]) == (stage, "measured")
    assert found["held_bytes"] == pytest.approx(mib * MIB, rel=0.05)


def test_feeding_on_tensorflow_1(tmp_path, python_for):
    done = scenario(tmp_path, python_for("1.15"), "feeding/constant", "feeding/repeat")
    assert "Traps found: 1 of 1. Remedies clean: 1 of 1." in done.stdout


def test_a_family_that_needs_a_later_tensorflow_is_refused(tmp_path, python_for):
    done = tfleak("scenario", "run", "records", "--python", python_for("1.15"), cwd=tmp_path)
    assert done.returncode == 2 and "needs TensorFlow 2.4 or later, and this is 1.15" in done.stderr
    assert not list(tmp_path.iterdir())
