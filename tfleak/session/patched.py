"""Hands the patched text of a job's files to the agent, which executes it in their place."""

import io
import os
import tokenize
from collections.abc import Mapping
from pathlib import Path

from tfleak.agent.trials import patched_files


def store(recording: Path, texts: Mapping[str, str]) -> None:
    """Write the texts into a recording whose job has not started yet."""
    sources = {name: _encoded(name, text) for name, text in texts.items()}
    patched_files.write(str(recording), sources)


def _encoded(name: str, text: str) -> bytes:
    """Return a file's text in the encoding that it declares, or a cell's text in UTF-8."""
    if not os.path.isfile(name):
        return text.encode()
    text = text.removeprefix("\N{BYTE ORDER MARK}")
    encoding, _ = tokenize.detect_encoding(io.BytesIO(text.encode()).readline)
    return text.encode(encoding)
