"""Writes out what a running `fit` will do as a plain loop, to be read like one of the user's."""

from __future__ import annotations

import ast
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from tfleak.agent.python import frames, values, variables

FILE = "<fit>"  # what the statements written here have for a file name
STEPS_LINE = 2  # where the loop over an epoch's steps begins in them
_BATCH_HOOKS = ("on_train_batch_begin", "on_batch_begin", "on_train_batch_end", "on_batch_end")
_EPOCH_HOOKS = ("on_epoch_begin", "on_test_begin", "on_test_end", "on_epoch_end")
_CHECKPOINTS = ("ModelCheckpoint", "BackupAndRestore", "OrbaxCheckpoint")
# These only print, log or change a number. The last two do more if one of `_COSTLY_OPTIONS` is on.
_CHEAP = (
    "Callback", "History", "ProgbarLogger", "BaseLogger", "CSVLogger", "RemoteMonitor",
    "LambdaCallback", "LearningRateScheduler", "ReduceLROnPlateau", "TerminateOnNaN",
    "TqdmCallback", "TensorBoard", "EarlyStopping",
)  # fmt: skip
_COSTLY_OPTIONS = ("histogram_freq", "embeddings_freq", "restore_best_weights")


class Fit(NamedTuple):
    """The statements can be evaluated in the frame of Keras's `fit`."""

    loop: list[ast.stmt]
    afterwards: list[ast.stmt]
    # If a library's callback can stop it: the number of epochs that are sure to run.
    fewest_epochs: int | None


def read(fit: FrameType) -> Fit:
    step = "end_step" if "end_step" in fit.f_code.co_varnames else "step"
    each_batch, each_epoch, afterwards, patiences = [], _validation(fit), [], []
    callbacks = variables.read(fit, "callbacks")
    listed = "callbacks" if type(callbacks) is list else "callbacks.callbacks"
    if type(callbacks) is not list:  # it stays one before TensorFlow 2.2
        callbacks = values.attribute(callbacks, "callbacks")
    for index, callback in enumerate(callbacks if type(callbacks) is list else ()):
        name = f"{listed}[{index}]"
        each_batch += _calls(callback, name, _BATCH_HOOKS, f"{step}, logs")
        each_epoch += _calls(callback, name, _EPOCH_HOOKS, "epoch, logs")
        afterwards += _calls(callback, name, ("on_train_end",), "logs")

        classes = [kind.__name__ for kind in type(callback).__mro__]
        frequency = values.attribute(callback, "save_freq")
        if any(kind in _CHECKPOINTS for kind in classes):
            if type(frequency) is int:
                each_batch.append(f"if batches_so_far() % {frequency} == 0: save()")
            else:
                each_epoch.append("save()")
        elif _has_costly_library_code(callback):
            each_epoch.append("callback()")
        if any("Stop" in kind or "Prun" in kind for kind in classes):
            patiences.append(_patience(callback))

    lines = ["for epoch in range(initial_epoch, epochs):", f"  for {step} in count():", "    pass"]
    lines += [f"    {line}" for line in each_batch]
    # The test makes a branch of the end of an epoch, so that it is known when that has run.
    lines += ["  if epoch >= initial_epoch:", "    pass"]
    lines += [f"    {line}" for line in each_epoch]
    lines += ["  logs = next_logs()"]
    return Fit(_parse(lines), _parse(afterwards), min(patiences, default=None))


def _parse(lines: list[str]) -> list[ast.stmt]:
    return ast.parse("\n".join(lines)).body


def _validation(fit: FrameType) -> list[str]:
    split = variables.read(fit, "validation_split")
    if variables.read(fit, "validation_data") is None and not (type(split) is float and split):
        return []
    if type(variables.read(fit, "validation_freq")) is int:
        return ["if (epoch + 1) % validation_freq == 0: validation()"]
    if variables.read(fit, "validation_freq") is None:
        return ["validation()"]
    return ["if epoch + 1 in validation_freq: validation()"]


def _calls(callback: Any, name: str, hooks: tuple[str, ...], arguments: str) -> list[str]:
    """Return a call of each of these methods that the user wrote."""
    calls = []
    for hook in hooks:
        if _is_users(values.attribute(callback, hook)):
            given = "logs" if hook.startswith("on_test") else arguments
            calls.append(f"{name}.{hook}({given})")
    return calls


def _is_users(function: Any) -> bool:
    function = values.attribute(function, "__func__") or function
    return type(function) is FunctionType and frames.is_users(function.__code__.co_filename)


def _has_costly_library_code(callback: Any) -> bool:
    for option in _COSTLY_OPTIONS:
        value = values.attribute(callback, option)
        if type(value) in (bool, int) and value:
            return True
    for kind in type(callback).__mro__:
        if "on_epoch_end" in vars(kind):
            return kind.__name__ not in _CHEAP and not _is_users(vars(kind)["on_epoch_end"])
    return False


def _patience(callback: Any) -> int:
    """Return the number of epochs that `EarlyStopping` lets run in any case, and 0 for another."""
    if type(callback).__name__ != "EarlyStopping":
        return 0
    counts = [values.attribute(callback, name) for name in ("patience", "start_from_epoch")]
    return sum(count for count in counts if type(count) is int)
