"""Writes out what a running `fit` will do as a plain loop, to be read like one of the user's.

The loop uses the variables of Keras's own `fit`, so it is evaluated against that frame's values.
https://github.com/keras-team/keras/blob/v2.15.0/keras/engine/training.py
https://github.com/keras-team/keras/blob/v2.15.0/keras/callbacks.py
"""

import textwrap
from dataclasses import dataclass
from typing import Any

import libcst as cst

from tfleak.source import evaluate, index
from tfleak.source.evaluate import UNKNOWN, JobObject, ValueTable
from tfleak.source.index import SourceFile

PATH = "<fit>"

STEPS_LINE = 2  # where the loop over an epoch's steps begins

# The test makes a branch of the end of an epoch, so that it is known when that has first run.
_TEMPLATE = """\
for epoch in range(initial_epoch, epochs):
    for {step} in count():
{after_batch}
    if epoch >= initial_epoch:
{after_epoch}
    logs = next_logs()
with end_of_training:
{after_training}
"""
_BATCH_HOOKS = ("on_train_batch_begin", "on_batch_begin", "on_train_batch_end", "on_batch_end")
_EPOCH_HOOKS = ("on_epoch_begin", "on_test_begin", "on_test_end", "on_epoch_end")
_CHECKPOINT_CALLBACKS = ("ModelCheckpoint", "BackupAndRestore", "OrbaxCheckpoint")
# These only print, log or change a number. The last two do more if one of `_COSTLY_OPTIONS` is on.
_CHEAP_CALLBACKS = (
    "Callback", "History", "ProgbarLogger", "BaseLogger", "CSVLogger", "RemoteMonitor",
    "LambdaCallback", "LearningRateScheduler", "ReduceLROnPlateau", "TerminateOnNaN",
    "TqdmCallback", "TensorBoard", "EarlyStopping",
)  # fmt: skip
_COSTLY_OPTIONS = ("histogram_freq", "embeddings_freq", "restore_best_weights")


@dataclass(frozen=True)
class Fit:
    """The code that stands for a running `fit`: its loop, and what runs after that."""

    file: SourceFile
    loop: cst.CSTNode
    after_training: list[cst.CSTNode]
    # If a library's callback can stop it, this many epochs are still sure to run.
    fewest_epochs: int | None


def write_out(table: ValueTable) -> Fit:
    """Return the code for the `fit` whose frame has these values."""
    step = "end_step" if table.has_variable("end_step") else "step"
    after_batch: list[str] = []
    after_epoch = _validation(table)
    after_training: list[str] = []
    patiences = []
    callbacks = _callbacks(table)
    if callbacks is None:  # any of them may be costly, or stop the job
        after_epoch.append("callback()")
        patiences.append(0)
    for name, callback in (callbacks or {}).items():
        after_batch += _calls_of_users_hooks(callback, name, _BATCH_HOOKS, f"{step}, logs")
        after_epoch += _calls_of_users_hooks(callback, name, _EPOCH_HOOKS, "epoch, logs")
        after_training += _calls_of_users_hooks(callback, name, ("on_train_end",), "logs")

        classes = _class_names(callback)
        if any(class_name in _CHECKPOINT_CALLBACKS for class_name in classes):
            frequency = callback.attribute("save_freq")
            if type(frequency) is int:
                after_batch.append(f"if batches_so_far() % {frequency} == 0: save()")
            else:
                after_epoch.append("save()")
        elif _runs_costly_library_code(callback):
            after_epoch.append("callback()")
        if any("Stop" in class_name or "Prun" in class_name for class_name in classes):
            patiences.append(_patience(callback))

    text = _TEMPLATE.format(
        step=step,
        after_batch=_block(after_batch, depth=2),
        after_epoch=_block(after_epoch, depth=2),
        after_training=_block(after_training, depth=1),
    )
    file = SourceFile(PATH, text)
    loop, ending = file.statements()
    assert isinstance(ending, cst.With)
    return Fit(file, loop, index.flatten(ending.body), min(patiences, default=None))


def _block(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines or ["pass"]), "    " * depth)


def _callbacks(table: ValueTable) -> dict[str, JobObject] | None:
    """Map an expression for each callback to the callback. Return None if they are too many."""
    name, listed = "callbacks", table.variable("callbacks")
    if not (isinstance(listed, JobObject) and listed.kind == "list"):
        # From TensorFlow 2.2 on, the variable is a CallbackList.
        name, listed = "callbacks.callbacks", evaluate.attribute(listed, "callbacks")
    items = listed.items() if isinstance(listed, JobObject) else ()
    if items is None:
        return None
    callbacks = {}
    for position, callback in enumerate(items):
        if isinstance(callback, JobObject):
            callbacks[f"{name}[{position}]"] = callback
    return callbacks


def _validation(table: ValueTable) -> list[str]:
    split = table.variable("validation_split")
    has_split = type(split) is float and split > 0
    if _is_unset(table.variable("validation_data")) and not has_split:
        return []
    frequency = table.variable("validation_freq")
    if _is_unset(frequency):
        return ["validation()"]
    if type(frequency) is int:
        return ["if (epoch + 1) % validation_freq == 0: validation()"]
    return ["if epoch + 1 in validation_freq: validation()"]


def _is_unset(value: Any) -> bool:
    return value is None or value is UNKNOWN


def _calls_of_users_hooks(
    callback: JobObject, name: str, hooks: tuple[str, ...], arguments: str
) -> list[str]:
    calls = []
    for hook in hooks:
        if _is_users(callback.attribute(hook)):
            given = "logs" if hook.startswith("on_test") else arguments
            calls.append(f"{name}.{hook}({given})")
    return calls


def _is_users(function: Any) -> bool:
    """Return whether a function, or a method that wraps one, is in the user's own code."""
    if not isinstance(function, JobObject):
        return False
    return function.is_users_function or _is_users(function.own_attribute("__func__"))


def _class_names(callback: JobObject) -> list[str]:
    callback_class = callback.class_object()
    if callback_class is None:
        return []
    return callback_class.value.bases or []


def _runs_costly_library_code(callback: JobObject) -> bool:
    for option in _COSTLY_OPTIONS:
        value = callback.attribute(option)
        if type(value) in (bool, int) and value:
            return True
    method = evaluate.attribute(callback.class_object(), "on_epoch_end")
    if not isinstance(method, JobObject) or _is_users(method):
        return False
    defining_class = (method.value.name or "").partition(".")[0]  # it is a qualified name
    return defining_class not in _CHEAP_CALLBACKS


def _patience(callback: JobObject) -> int:
    """Return the number of epochs that `EarlyStopping` lets run in any case, and 0 for another."""
    if callback.value.name != "EarlyStopping":
        return 0
    counts = [callback.attribute(name) for name in ("patience", "start_from_epoch")]
    return sum(count for count in counts if type(count) is int)
