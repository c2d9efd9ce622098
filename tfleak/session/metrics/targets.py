"""Where the user wants metrics to go, and the checks that are made before the job starts.

Only a value that could never work is refused. A full disk or a busy port may pass, and is no reason
to lose a job that has waited in a queue, so it gives a warning later.
"""

import importlib
import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tfleak.session.commands import refuse_to_overwrite_script
from tfleak.session.errors import Misuse

MAX_PORT = 65535
_DEFAULT_HOST = "127.0.0.1"
_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]+)):)?(?P<port>[0-9]{1,5})")
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_URL = re.compile(r"\w+://")


class Address(NamedTuple):
    host: str
    port: int  # 0 means any free port

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}"


@dataclass(frozen=True)
class Targets:
    """The values of --metrics-file, --metrics-port and --tensorboard."""

    file: Path | None = None
    address: Address | None = None
    logdir: Path | None = None


def parse(file: str | None, address: str | None, logdir: str | None) -> Targets:
    """Return the targets that the options name, or raise Misuse if one could never work."""
    return Targets(
        file=None if file is None else _parse_file(file),
        address=None if address is None else _parse_address(address),
        logdir=None if logdir is None else _parse_logdir(logdir),
    )


def _parse_file(text: str) -> Path:
    path = _local_path("--metrics-file", text)
    if text.endswith("/") or os.path.isdir(path):
        example = os.path.join(text, "tfleak.prom")
        raise Misuse(f"--metrics-file takes a file, and {text} is a folder. Try {example}.")
    is_special = os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path))
    if is_special:
        raise Misuse(f"--metrics-file would replace {text}, which is not a regular file.")
    refuse_to_overwrite_script("--metrics-file", path)
    return path


def _parse_address(text: str) -> Address:
    found = _ADDRESS.fullmatch(text)
    if not found or int(found["port"]) > MAX_PORT:
        raise Misuse(
            f"--metrics-port takes a port up to {MAX_PORT} with an optional host, such as 9464,"
            f" 0.0.0.0:9464 or [::]:9464, and not {text!r}."
        )
    return Address(found["ipv6"] or found["host"] or _DEFAULT_HOST, int(found["port"]))


def _parse_logdir(text: str) -> Path:
    path = _local_path("--tensorboard", text)
    if os.path.exists(path) and not os.path.isdir(path):
        raise Misuse(f"--tensorboard takes a folder, and {text} is not one.")
    try:
        _import_tensorboard()
    except Exception as error:  # a protobuf of the wrong version raises errors of several types
        command = f"{shlex.quote(sys.executable)} -m pip install tensorboard"
        raise Misuse(
            f"--tensorboard needs the tensorboard package, which cannot be imported ({error})."
            f" Install it beside tfleak: {command}"
        ) from error
    return path


def _import_tensorboard() -> None:
    """Import TensorBoard's writer, and leave the environment as the job is to inherit it.

    It imports NumPy, whose OpenBLAS would start a thread for each core, under the job's limits.
    """
    before = os.environ.get(_BLAS_THREADS)
    os.environ[_BLAS_THREADS] = "1"
    try:
        importlib.import_module("tfleak.session.metrics.event_files")
    finally:
        if before is None:
            del os.environ[_BLAS_THREADS]
        else:
            os.environ[_BLAS_THREADS] = before


def _local_path(option: str, text: str) -> Path:
    if not text:
        raise Misuse(f"{option} needs a path, and was given an empty one.")
    if _URL.match(text):
        raise Misuse(f"{option} cannot write to {text}. Give it a local or mounted path.")
    return Path(os.path.expanduser(text))
