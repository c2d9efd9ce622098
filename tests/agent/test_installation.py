import pytest
from support import script, watch

from tfleak.agent.tensorflow.configuration import installed_from


@pytest.mark.parametrize(
    ("name", "installer", "tag", "expected"),
    [
        ("tensorflow_cpu-2.15.1", "pip", "manylinux_2_17_x86_64", "binary"),
        ("tensorflow-2.15.1", "conda", "linux_x86_64", "binary"),
        ("tensorflow-2.15.1", "pip", "linux_x86_64", "source"),
        ("tensorflow-2.15.1", "pip", "macosx_12_0_arm64", None),
        ("tensorflow_io-0.37.0", "pip", "manylinux_2_17_x86_64", None),
    ],
)
def test_a_published_wheel_is_told_from_a_local_build(tmp_path, name, installer, tag, expected):
    script(tmp_path, installer, f"{name}.dist-info/INSTALLER")
    script(tmp_path, f"Wheel-Version: 1.0\nTag: cp311-cp311-{tag}\n", f"{name}.dist-info/WHEEL")
    assert installed_from(str(tmp_path / "tensorflow/python/framework/versions.py")) == expected


@pytest.mark.tensorflow
@pytest.mark.parametrize("version", ["newest", "1.15"])
def test_a_run_records_the_build_as_tensorflow_gives_it(tmp_path, python_for, version):
    job = script(tmp_path, "import tensorflow as tf\nprint(tf.version.COMPILER_VERSION)\n")
    watched = watch(tmp_path, "--python", python_for(version), job)
    environment = watched.report["environment"]
    assert environment["tensorflow compiler"] == watched.done.stdout.strip()
    assert environment["tensorflow installed from"] == "binary" and environment["OS"]
