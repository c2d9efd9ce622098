"""Memory-leak diagnostics for TensorFlow pipelines.

`step` is the whole Python API. Every subpackage is private.
"""

from __future__ import annotations

import sys

__all__ = ["step"]
__version__ = "0.1.0"


def step(label: str = "step") -> None:
    """Mark one repetition of the job's work, in place of the steps that tfleak finds by itself.

    Growth is then reported per `label`. Outside `tfleak run` this does nothing.
    """
    agent = sys.modules.get("tfleak.agent.startup")
    if agent is not None:
        agent.mark_step(label)
