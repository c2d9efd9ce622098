"""Starts tfleak's agent, then steps aside for the sitecustomize that Python would have run.

Any interpreter under the job imports this file, so it must parse on Python 2.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401


def _load_importer(here):  # type: (str) -> Any
    """Return a PrivateImporter, loaded by its path so that `sys.modules` does not change."""
    path = os.path.join(here, "private_imports.py")
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("private_imports", path)
    namespace = {"__name__": "private_imports"}  # type: dict[str, Any]
    code = loader.get_code("private_imports")
    vars(sys.modules["_imp"])["_fix_co_filename"](code, "<tfleak>")  # so that coverage skips it
    exec(code, namespace)
    return namespace["PrivateImporter"](os.path.dirname(os.path.dirname(here)))


def _start_agent(here):  # type: (str) -> None
    """Start the agent, and leave the garbage collector as it would have been without it."""
    import gc

    was_enabled, count = gc.isenabled(), gc.get_count()[0]
    gc.disable()
    try:
        existing_objects = gc.get_objects()
        importer = _load_importer(here)
        startup = importer.import_agent("startup")
        sys.modules.update(importer.shared_modules())
        startup.start(existing_objects, count)
    finally:
        if was_enabled:
            gc.enable()


def _report_failure(error):  # type: (Exception) -> None
    """Tell the supervisor why the agent did not start, without using any of tfleak's code.

    Nothing is printed, because the standard streams belong to the job.
    """
    line = type(error).__name__ + ": " + " ".join(str(error).split()) + "\n"
    try:
        path = os.path.join(os.environ["_TFLEAK_RECORDING"], "start-failed")
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            file.write(line.encode("utf-8", "replace"))
    except (KeyError, OSError):
        pass


def _boot():  # type: () -> None
    """Start the agent, and then import the sitecustomize that this file has shadowed."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info >= (3, 7) and "tfleak" not in sys.modules:
        try:
            _start_agent(here)
        except Exception as error:  # the job runs unwatched
            _report_failure(error)

    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


_boot()
