"""Starts tfleak's agent, then steps aside for the sitecustomize that Python would have run.

Any interpreter under the job imports this file, so it must parse on Python 2.
"""

import os
import sys


def _start_agent(package):  # type: (str) -> None
    import importlib.util

    # By location: this interpreter may have no tfleak, and must not gain tfleak's site-packages.
    spec = importlib.util.spec_from_file_location("tfleak", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["tfleak"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tfleak"])
    importlib.import_module("tfleak.agent.startup").start()


def _boot():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info >= (3, 7) and "tfleak" not in sys.modules:
        try:  # noqa: SIM105
            _start_agent(os.path.dirname(os.path.dirname(here)))
        except Exception:  # the job runs unwatched, and the report says so
            pass

    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


_boot()
