"""Memory-leak diagnostics for TensorFlow pipelines.

`step` and `watch` are the whole Python API. Every subpackage is private.

PYTEST_DONT_REWRITE: under `tfleak run`, this is imported before pytest, which would warn of that.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # not typing's, which takes time to import
if TYPE_CHECKING:
    from typing import Any, Callable

    from tfleak.integrations.watching import Watching

__all__ = ["step", "watch"]
__version__ = "0.3.0"

_step_listeners: list[Callable[[str], None]] = []  # one for each agent in this process


def step(label: str = "step") -> None:
    """Mark one repetition of the job's work, in place of the steps that tfleak finds by itself.

    Growth is then reported per `label`. Outside `tfleak run` and `watch` this does nothing.
    """
    for listener in _step_listeners:
        listener(label)


def watch(*, min_retained: int | str | None = None) -> Watching:
    """Watch a block of this process: `with tfleak.watch() as w: ...`, then `w.report`.

    `min_retained` is the smallest bounded holder to report, in bytes or as text such as "200M".
    """
    if sys.version_info < (3, 10):
        raise RuntimeError("tfleak.watch() needs Python 3.10. For older ones, use `tfleak run`.")
    from tfleak.integrations.watching import Watching

    return Watching(min_retained)


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext tfleak`."""
    from tfleak.integrations import ipython

    ipython.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from tfleak.integrations import ipython

    ipython.unload(shell)
