"""Patches for tf.data pipelines.

    moves.py     moves a shuffle or a cache, or removes a cache
    sizes.py     sets the size of a buffer, or the parallelism of a stage
    sources.py   keeps the data of `from_tensor_slices` off the GPU, or streams it
    views.py     copies slices

Those use:

    flow.py          follows a dataset upstream through the source
    dependencies.py  finds the code that a stage's arguments depend on
    recorded.py      finds the same stages in the recording, and the state that they have
    restarts.py      finds what reading ahead leaves behind for the next iterator
    placement.py     chooses how to reorder stages in the source
    rewrite.py       cuts and pastes their text

When each patch is safe:

- Copying views is safe if the elements are dense tensors.
- A shuffle moves with the `repeat`, `take` or `skip` that its order depends on. That is safe if the
  maps that it crosses have no random or stateful op, and errors are not ignored.
- A cache can move if it is in memory, and the maps that it crosses have no state and read no files.
  It can be removed if it never finishes, or if its input is the same in each pass.
- A `prefetch` or `num_parallel_calls` can be lowered if the stages before it share no state with
  the rest of the job, and no later iterator can tell how far it read ahead.
- A file reader's `buffer_size` can always be lowered.
- `from_tensor_slices` can be built on the CPU, or streamed, if its arrays are never changed.
- A smaller shuffle, `cycle_length` or batch is never safe.

A constant that has other uses is left alone, and no stage moves across a helper with two callers.
"""

from collections.abc import Iterator

from tfleak.patches.candidate import Candidate, NoCandidate, Problem, Proposal
from tfleak.patches.pipelines import moves, sizes, sources, views
from tfleak.patches.pipelines.recorded import Run
from tfleak.report import fixes
from tfleak.source.document import CannotEdit


def propose(problem: Problem) -> Iterator[Proposal]:
    """Yield the edits for a finding, the best first. Yield nothing if it is of another subject."""
    for fix in sorted(problem.finding.fixes, key=_removes_idle_cache, reverse=True):
        if fix.site is None or fix.site.node is None:
            continue  # It is not about a stage.
        try:
            candidate = _candidate(Run(problem), fix)
        except CannotEdit as error:
            yield NoCandidate(str(error))
        else:
            if candidate:
                yield candidate


def _removes_idle_cache(fix: fixes.Fix) -> bool:
    """Return whether a fix removes a cache after `repeat`, which saves more than moving it."""
    return isinstance(fix, fixes.RemoveCache) and fix.flaw is fixes.CacheFlaw.FOLLOWS_REPEAT


def _candidate(run: Run, fix: fixes.Fix) -> Candidate | None:
    match fix:
        case fixes.MoveStage():
            return moves.move_stage(run, fix)
        case fixes.RemoveCache():
            return moves.remove_cache(run, fix)
        case fixes.CopyViews():
            return views.copy_views(run, fix)
        case fixes.SetArgument(argument="filename"):
            raise CannotEdit(
                "a cache on disk needs a place with enough room, which you must choose"
            )
        case fixes.SetArgument():
            return sizes.set_size(run, fix)
        case fixes.AppendPrefetch():
            return sizes.append_prefetch(run, fix)
        case fixes.LowerArgument():
            return sizes.lower_size(run, fix)
        case fixes.RemoveArgument():
            return sizes.remove_parallelism(run, fix)
        case fixes.BuildOnCpu():
            return sources.build_on_cpu(run, fix)
        case fixes.StreamData():
            return sources.stream(run, fix)
    return None
