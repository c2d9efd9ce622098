"""A rule about datasets that are saved one after another.

https://github.com/tensorflow/tensorflow/issues/56177
"""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.rules.rule import Case, Description, Explanation, Footprint, Strength, rule
from tfleak.report import Kind
from tfleak.report.fixes import Advice, Effect, either
from tfleak.report.words import size

# A dataset is built for each `save` if the two counts agree within this share.
_COUNT_TOLERANCE = 0.1


@rule(
    Kind.DATASETS_SAVED,
    cause="Each `Dataset.save` leaves a compiled function behind, and sometimes the data.",
    fix="Save in a child process.",
    supersedes=[Kind.FUNCTION_REBUILT],
)
def datasets_saved(case: Case) -> Explanation | None:
    if not case.shape.grows:
        return None
    for saves in case.process.repeated_calls:
        if not (_is_dataset_save(saves) and saves.count >= case.policy.fewest_rises):
            continue
        if case.account.stage:
            is_linked = _outlives_each_save(case, case.account.stage, saves)
        elif case.account.line:
            is_linked = case.account.line.place == saves.place and case.allocated_by_tensorflow
        else:
            is_linked = case.covers_all_lines
        if is_linked and case.keeps_pace(saves.made):
            describe = partial(_describe_saves, saves)
            return Explanation(Strength.OWN_CALL, describe, group_keys=[saves.place])
    return None


def _is_dataset_save(repeated: RepeatedCall) -> bool:
    """Return whether the call is `Dataset.save`, which traces its `shard_func` each time."""
    return bool(
        repeated.activity.name == "save" and repeated.traces and repeated.traces.for_dataset
    )


def _outlives_each_save(case: Case, usage: StageUsage, saves: RepeatedCall) -> bool:
    """Return whether the stage is built once for each `save`, and keeps more than one's data."""
    censuses = case.process.timeline.censuses.get(usage.node.id)
    if not censuses or case.breakdown.live_instances_with(case.process, usage):
        return False
    _, last = censuses[-1]
    if abs(last.made - saves.count) > max(_COUNT_TOLERANCE * saves.count, 1):
        return False
    needed = usage.capacity.bytes if usage.capacity else None
    return bool(needed and usage.peak >= case.policy.fewest_rises * needed)


def _describe_saves(saves: RepeatedCall, footprint: Footprint) -> Description:
    evidence = [
        f"`save` has been called {saves.count:,} times. Each call has traced a new function, and"
        f" left about {size(footprint.held / saves.count)} behind."
    ]
    stages = [case for case in footprint.cases if case.account.stage]
    if stages:
        evidence.append(
            f"{size(stages[0].shape.gained)} of it is the data of {stages[0].account.name}, which"
            " TensorFlow still has after the Python datasets have gone."
        )
    in_workers = Advice(
        "Build and save each dataset in a worker process that is replaced from time to time:"
        ' `multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=100)`, with'
        " `pool.map(build_and_save, parts, chunksize=1)`. A dataset cannot be passed to a worker."
    )
    other_format = Advice(
        "write the data with `tf.io.TFRecordWriter` or `np.savez`, which changes results: the files"
        " have another format.",
        effect=Effect.OTHER,
    )
    return Description(
        summary="each `Dataset.save` leaves memory behind in TensorFlow",
        evidence=evidence + remedies.describe_useless_calls(footprint.main_case.process),
        fixes=either(in_workers, other_format),
        call=saves.call,
    )
