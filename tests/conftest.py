import os
import shutil
import sys

import pytest
from hypothesis import settings
from support import ROOT

# Without bytecode, every run of tfleak takes half a second longer.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--update-goldens", action="store_true", help="rewrite goldens, generated docs"
    )


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(name):
    """Refuse a test whose variants are all marked slow, because CI would never run it.

    This hook sees all the variants of one function, before any option or node id selects some.
    """
    collected = yield
    variants = collected if isinstance(collected, list) else []
    if variants and all(variant.get_closest_marker("slow") for variant in variants):
        raise pytest.Collector.CollectError(
            f"Every variant of {name} is marked slow. Leave one unmarked, for `make test`."
        )
    return collected


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("needs a GPU")


def _built(name):
    python = ROOT / ".envs" / name / "bin" / "python"
    if not python.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}: run `make test`")
    return str(python)


@pytest.fixture(scope="session")
def bare_python():
    """A given version of Python, with no packages."""
    return lambda version: _built(f"py-{version}")


@pytest.fixture(scope="session")
def python_on_old_glibc():
    return _built("glibc-2.17")


@pytest.fixture(scope="session")
def python_for():
    """The interpreter that has a given TensorFlow. `make test` builds the older ones."""
    return lambda version: sys.executable if version == "newest" else _built(f"tf-{version}")
