"""Advice for a stage that a library built, whose source the user cannot edit."""

from tfleak.analysis.model import effects
from tfleak.analysis.model.api import Api
from tfleak.analysis.model.stages import Usage

_STREAM_TO_KERAS = (
    "Keras copies the arrays that it is given into tensors. Give it a `{api.batches}` that "
    "slices one batch at a time, or a `tf.data` pipeline that reads from disk. For `fit`, that "
    "changes results unless you shuffle the rows in each epoch, as it does for arrays."
)
# By library and op: the argument that controls the stage, and what to do with it.
_CONTROLS = {
    ("tensorflow_datasets", "Cache"): (
        "read_config",
        "Pass `read_config=tfds.ReadConfig(try_autocache=False)`.",
    ),
    ("tensorflow_datasets", "Prefetch"): (
        "read_config",
        "Pass `read_config=tfds.ReadConfig(skip_prefetch=True)`, and prefetch a few batches last.",
    ),
    ("tensorflow_datasets", "TFRecord"): (
        "read_config",
        "Pass `read_config=tfds.ReadConfig(override_buffer_size=1 << 20)`. Or lower its "
        "`interleave_cycle_length`, which changes results: fewer files are mixed at a time.",
    ),
    ("keras", "Shuffle"): (
        "batch_size",
        "Keras shuffles 8 batches at a time. Pass `shuffle=False` and shuffle the file names or "
        "indices in each epoch yourself, or lower `batch_size`. Either changes results.",
    ),
    ("keras", "Tensor"): ("x", _STREAM_TO_KERAS),
    ("keras", "TensorSlice"): ("x", _STREAM_TO_KERAS),
}


def library_evidence(usage: Usage) -> list[str]:
    """Return a sentence that names the library call that built the stage, if a library did."""
    call = usage.stage.call
    if call.library is None:
        return []
    argument: str | None = usage.node.size_argument
    if not argument and (call.library, usage.node.op) in _CONTROLS:
        argument, _ = _CONTROLS[call.library, usage.node.op]
    control = f"; its `{argument}` argument controls it" if argument else ""
    return [f"`{call.library_call}` in {call.library} built this `{usage.name}`{control}."]


def library_fix(usage: Usage, api: Api) -> str | None:
    """Return how to shrink a stage through the library that built it, or None if none did."""
    call = usage.stage.call
    if call.library is None:
        return None
    effect = effects.of_shrinking(usage.node.op)
    if usage.node.size_argument:
        fix = f"Pass a smaller `{usage.node.size_argument}` to `{call.library_call}`."
        return f"{fix} {effect}".rstrip()
    if (call.library, usage.node.op) in _CONTROLS:
        _, advice = _CONTROLS[call.library, usage.node.op]
        return advice.format(api=api)
    fix = (
        f"Look among the arguments of `{call.library_call}` for one that turns off or shrinks its "
        f"`{usage.name}`. {effect}"
    )
    return f"{fix.rstrip()} If there is none, build this part of the pipeline yourself."
