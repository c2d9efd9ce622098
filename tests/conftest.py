import os
import shutil
import sys

import pytest
from hypothesis import settings
from support import ROOT

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--update-goldens", action="store_true", help="rewrite goldens, generated docs"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def python_for():
    """The interpreter that has a given TensorFlow. `make test` builds the older ones."""

    def find(version):
        if version == "newest":
            return sys.executable
        python = ROOT / ".envs" / f"tf-{version}" / "bin" / "python"
        if not python.exists():
            missing = pytest.fail if os.environ.get("CI") else pytest.skip
            missing(f"no TensorFlow {version}: run `make test`")
        return str(python)

    return find
