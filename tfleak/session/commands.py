"""Turns what the user typed into the job's command, and checks it before anything is written."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tfleak.agent.notebook.cells import UnreadableNotebook, read_cells
from tfleak.session.errors import Misuse

_FIND_MODULE_CODE = (
    "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
)


@dataclass(frozen=True)
class Command:
    """The command line that starts a job."""

    words: Sequence[str]
    name: str  # used to name the run's folder


def for_script(script: str, arguments: Sequence[str], python: str | None) -> Command:
    """Return the command that runs a Python script or notebook. "-" is standard input."""
    path = Path(script)
    if script != "-":
        if not path.exists():
            hint = f" To run the program of that name: tfleak run -- {script} ..."
            raise Misuse(f"There is no script {script}.{hint if shutil.which(script) else ''}")
        if path.is_dir() and not (path / "__main__.py").exists():
            raise Misuse(f"{script} is a folder with no __main__.py. Name a script inside it.")
        if not os.access(path, os.R_OK):
            raise Misuse(f"The script {script} cannot be read: permission denied.")
        if path.suffix.lower() == ".ipynb":
            return _for_notebook(script, arguments, interpreter(python))
        if path.suffix.lower() in (".sh", ".bash"):
            raise Misuse(f"{script} is a shell script. Run it as: tfleak run -- bash {script}")
    return Command([interpreter(python), script, *arguments], path.stem)


def _for_notebook(notebook: str, arguments: Sequence[str], python: str) -> Command:
    """Return the command that runs a notebook, once it is known that `python` can."""
    try:
        read_cells(notebook)
    except UnreadableNotebook as reason:
        raise Misuse(f"The notebook {notebook} cannot be run: {reason}.") from reason
    if not _has_module(python, "IPython"):
        raise Misuse(
            f"A notebook needs IPython, and {python} has none. Run `{python} -m pip install"
            " ipython`, or give your kernel's interpreter with --python."
        )
    # The agent makes tfleak importable in the job's interpreter when it starts.
    words = [python, "-m", "tfleak.agent.notebook", notebook, *arguments]
    return Command(words, Path(notebook).stem)


def for_module(module: str, arguments: Sequence[str], python: str | None) -> Command:
    return Command([interpreter(python), "-m", module, *arguments], module)


def for_program(words: Sequence[str], python: str | None) -> Command:
    """Return the command for the words that followed `--`."""
    if words[0].lower().endswith((".py", ".ipynb")) and not shutil.which(words[0]):
        return for_script(words[0], words[1:], python)
    if python:
        raise Misuse("--python applies to a script or -m. After --, the command picks its Python.")
    if not shutil.which(words[0]):
        if not os.path.exists(words[0]):
            raise Misuse(f"There is no command {words[0]}.")
        hint = "" if os.sep in words[0] else f" (for a file in this folder, write ./{words[0]})"
        raise Misuse(f"{words[0]} is not executable{hint}.")
    scripts = (word for word in words if word.lower().endswith((".py", ".sh")))
    return Command(words, Path(next(scripts, words[0])).stem)


def interpreter(python: str | None) -> str:
    """Return the requested interpreter, or else the one that `python` means in this shell.

    The path is absolute, because some jobs start in another folder.
    """
    if python is None:
        return os.path.abspath(shutil.which("python") or shutil.which("python3") or sys.executable)
    python = os.path.expanduser(python)  # a shell does not expand --python=~/env/bin/python
    found = shutil.which(python)
    if found:
        return os.path.abspath(found)
    inside = Path(python, "bin", "python")
    if inside.exists():
        raise Misuse(f"--python {python} is a folder. Its interpreter is {inside}.")
    raise Misuse(f"--python {python}: there is no such interpreter, or it is not executable.")


def interpreter_with_tensorflow(python: str | None, purpose: str, or_else: str = "") -> str:
    """Return an interpreter that has TensorFlow, to run one of tfleak's own scripts.

    Unless `python` names one, tfleak's own interpreter is the fallback. `purpose` starts the error
    message and `or_else` ends it.
    """
    candidates = [interpreter(python)]
    if not python:
        candidates.append(sys.executable)
    for candidate in candidates:
        if _has_module(candidate, "tensorflow"):
            return candidate
    raise Misuse(
        f"{purpose} needs TensorFlow, and {candidates[0]} does not have it. Install it there "
        f"(pip install tensorflow), or name an interpreter that has it with --python.{or_else}"
    )


def _has_module(python: str, name: str) -> bool:
    try:
        completed = subprocess.run(
            [python, "-c", _FIND_MODULE_CODE, name], stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError as error:
        raise Misuse(f"Cannot start {python}: {error.strerror}.") from error
    return completed.returncode == 0


def refuse_to_overwrite_script(option: str, path: Path) -> None:
    """Raise Misuse if an option's output is a script, as happens when its value is forgotten."""
    if path.suffix.lower() in (".py", ".ipynb", ".sh"):
        raise Misuse(f"{option} would replace {path}. Give it a file to write, before the script.")
