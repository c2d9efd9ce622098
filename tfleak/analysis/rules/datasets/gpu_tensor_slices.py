"""The copy on a GPU of arrays that went into from_tensor_slices."""

from functools import partial

from tfleak.analysis.model.devices import DevicePool
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.rules.datasets.tensor_slices import data_name
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size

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
    sources = (each for each in account.space.stages.values() if each.node.device == pool.name)
    for usage in sources:
        built_here = account.line and account.line.place in map(
            place_of, usage.stage.call.frames[:1]
        )
        # The line may also train, and then the step's tensors are its own too.
        built_here = built_here and usage.peak >= case.policy.most * account.peak
        if built_here or (account.stage and account.stage.stage is usage.stage):
            describe = partial(_words, usage, pool)
            return Explanation(Strength.OWN_CALL, describe, cause=[usage.stage.id])
    return None


def _words(usage: Usage, pool: DevicePool, fault: Fault) -> Words:
    case = fault.cases[0]
    series, call, reserved = case.account.bytes, usage.stage.call, pool.states[-1].reserved
    # The job's exit frees everything, so look a little before that.
    late = series[max(len(series) - 2, series.index(max(series)))]
    evidence = [
        f"TensorFlow makes a tensor of {data_name(usage)} on the GPU before it slices it.",
        "That memory is in use: the dataset, or something made from it, still refers to them."
        if late >= case.policy.most * max(series)
        else "Those bytes have since been freed, and are only pooled: TensorFlow can reuse them.",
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
