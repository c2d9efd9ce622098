"""The copy on a GPU of arrays that went into from_tensor_slices."""

from functools import partial

from tfleak.analysis.model.devices import DevicePool
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets.tensor_slices import data_name
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size

# If the line ends with less than this share of its peak, the data has left the GPU.
_IN_USE_SHARE = 0.5

_FIX = (
    'Build the dataset under `with tf.device("CPU"):`, which keeps the data on the host. Or stream '
    "it with `from_generator`."
)
_FIX_FOR_ARRAYS = (
    'Give `{}` a dataset in place of the arrays, and build it under `with tf.device("CPU"):`, which'
    " keeps the data on the host. For `fit`, that changes results unless the dataset shuffles every"
    " row."
)


@rule(
    Kind.GPU_TENSOR_SLICES,
    "`from_tensor_slices` puts a copy of the arrays on the GPU. The report says whether it is"
    " still in use.",
    'Build it under `tf.device("CPU")`, or stream it.',
)
def gpu_tensor_slices(case: Case) -> Explanation | None:
    account, pool = case.account, case.account.space.pool
    if pool is None or case.shape.grows:
        return None
    for usage in account.space.stages.values():
        if usage.node.device != pool.name:
            continue
        is_own_stage = account.stage and account.stage.stage is usage.stage
        if is_own_stage or _line_holds_stage(case, usage):
            describe = partial(_describe, usage, pool)
            return Explanation(Strength.OWN_CALL, describe, cause=[usage.stage.id])
    return None


def _line_holds_stage(case: Case, usage: Usage) -> bool:
    """Return whether the account's line built the stage, and most of its memory is the stage's."""
    line, frames = case.account.line, usage.stage.call.frames
    if not line or not frames or line.place != place_of(frames[0]):
        return False
    # The same line may also train, and then its account includes the step's tensors.
    return usage.peak >= case.policy.cause_share * case.account.peak


def _describe(usage: Usage, pool: DevicePool, fault: Fault) -> Words:
    case = fault.cases[0]
    series = case.account.bytes
    call = usage.stage.call
    reserved = pool.states[-1].reserved
    # The job's exit frees everything, so look a little before that.
    bytes_near_end = series[max(len(series) - 2, series.index(max(series)))]
    if bytes_near_end >= _IN_USE_SHARE * max(series):
        status = (
            "That memory is in use: the dataset, or something made from it, still refers to them."
        )
    else:
        status = (
            "Those bytes have since been freed, and are only pooled: TensorFlow can reuse them."
        )
    evidence = [
        f"TensorFlow makes a tensor of {data_name(usage)} on the GPU before it slices it.",
        status,
        "The pool never gives memory back, so `del`, `gc.collect()` and `clear_session()` do not"
        " lower `nvidia-smi`.",
    ]
    if reserved and pool.grows_on_demand(case.policy):
        evidence.append(
            f"The pool grows by doubling, so {size(pool.peak)} in use shows as {size(reserved)}."
        )
    return Words(
        summary=f"{call.name} at {case.process.places.of(call)} puts {size(fault.held)} on the GPU",
        evidence=evidence,
        fix=_FIX if not call.library_call else _FIX_FOR_ARRAYS.format(call.library_call),
        call=call,
        stage=usage,
    )
