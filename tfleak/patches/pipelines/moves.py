"""Moves a shuffle or a cache, or removes a cache, and says whether the elements stay the same."""

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.pipelines import dependencies, flow, placement
from tfleak.patches.pipelines.flow import Link
from tfleak.patches.pipelines.placement import Stretch
from tfleak.patches.pipelines.recorded import Run, State
from tfleak.patches.pipelines.rewrite import Rewrite
from tfleak.recording.events import ENDLESS
from tfleak.report.fixes import MoveStage, RemoveCache
from tfleak.source import index
from tfleak.source.document import CannotEdit
from tfleak.source.edits import find_argument

# These give one element for each that they take, so they commute with any choice of positions.
_ONE_FOR_ONE = ("map", "prefetch", "with_options")
_BATCHING = ("batch", "padded_batch")
# These choose and order elements by their positions, and never look at them.
_BY_POSITION = ("shuffle", "repeat", "take", "skip", "shard", "cache")
# After these, a dataset that never ends still never ends.
_KEEP_ENDLESS = (
    *_ONE_FOR_ONE, *_BATCHING, "shuffle", "skip", "shard", "filter", "unbatch", "enumerate",
    "repeat",
)  # fmt: skip
# A program that mentions one of these may carry on after a `map` has failed on an element.
_SURVIVES_ERRORS = ("ignore_errors", "InvalidArgumentError", "DataLossError", "OpError")

_SAME_PASSES = "No stage before the cache has state, so every pass gives the same elements anyway."


def move_stage(run: Run, fix: MoveStage) -> Candidate:
    program = run.program
    stage, anchor = run.link_at(fix.site), run.link_at(fix.anchor)
    if fix.goes_after:
        stretch = placement.find_stretch(program, stage, [anchor])
        return _move_cache_later(run, stretch)

    movers = [run.link_at(site) for site in fix.together] or [stage]
    stretch = placement.find_stretch(program, anchor, movers)
    texts = placement.reordered(program, stretch)
    moved = " and ".join(mover.mention(program) for mover in movers)
    summary = f"Move {moved} before {anchor.mention(program)}."
    risk = _risk_of_reordering(run, stretch)
    if risk is None:
        argument = (
            "The functions that it passes have no state, so each gives the same result for"
            " an element whenever it runs, and the same elements come in the same order."
        )
        return Candidate(summary=summary, texts=texts, argument=argument, saving=fix.saving)
    is_lone_cache = movers == [stage] and stage.name == "cache" and _is_in_memory(stage)
    if is_lone_cache and anchor.name != "map":
        difference = run.why_passes_may_differ(stage)
        if difference is None:
            return Candidate(summary=summary, texts=texts, argument=_SAME_PASSES, saving=fix.saving)
        risk = f"Other stages would be cached than before, and {difference}."
    return Candidate(summary=summary, texts=texts, risk=risk, saving=fix.saving)


def _risk_of_reordering(run: Run, stretch: Stretch) -> str | None:
    """Return a sentence on what may change when the movers come before the crossed stages."""
    program = run.program
    names = {mover.name for mover in stretch.movers}
    for mover in stretch.movers:
        if mover.name not in _BY_POSITION:
            return f"{mover.mention(program)} would be given other elements."
        if mover.name == "cache" and not _is_in_memory(mover):
            return (
                f"{mover.mention(program)} would store other elements in its files, and a run that"
                " finds files from before the change would read the wrong ones."
            )
    is_only_cache = names == {"cache"}
    for link in stretch.crossed:
        if link.name in _BATCHING and not is_only_cache:
            return f"Examples would be mixed before {link.mention(program)}, so the batches change."
        if link.name not in (*_ONE_FOR_ONE, *_BATCHING):
            return f"The examples may come in another order, because of {link.mention(program)}."
        # Unless a cache moves, the function still runs once for each element in each pass.
        allowed = [] if "cache" in names else [State.FILES, State.PURE_PYTHON]
        state = run.state_in_link(link, allowed)
        if state and "cache" in names:
            return f"The cache would no longer keep the first pass's results, and {state}."
        if state:
            return f"The function would see the examples in another order, and {state}."
    first_inputs = map(run.topology.inputs, run.nodes_of(stretch.links[0]))
    follows_shuffle = any(node.op == "Shuffle" for nodes in first_inputs for node in nodes)
    if follows_shuffle and stretch.movers[0].name == "repeat":
        return "TensorFlow would fuse `repeat` with the shuffle before it, which changes the order."
    if _leaves_fused_repeat(run, stretch.movers[-1]):
        return "TensorFlow would no longer fuse the shuffle with `repeat`, which changes the order."
    if not is_only_cache:
        for word in _SURVIVES_ERRORS:
            if run.program_mentions(word):
                return (
                    f"The program uses `{word}`. If the function fails on some examples, the others"
                    " come in another order."
                )
    return None


def _leaves_fused_repeat(run: Run, mover: Link) -> bool:
    """Return whether a finite `repeat` directly follows a shuffle, through any of its callers."""
    shuffles = [node for node in run.nodes_of(mover) if node.op == "Shuffle"]
    readers = [reader for node in shuffles for reader in run.topology.outputs[node.id]]
    return any(one.op == "Repeat" and one.arguments.get("count") != ENDLESS for one in readers)


def _move_cache_later(run: Run, stretch: Stretch) -> Candidate:
    """Return the edit that puts the stretch's first stage, a cache, after its last, a `take`."""
    cache, *others = stretch.links
    texts = placement.lower_crossed(run.program, Stretch(stretch.steps, others))
    summary = f"Move {cache.mention(run.program)} after {others[-1].mention(run.program)}."
    difference = run.why_passes_may_differ(others[-1])
    if difference:
        risk = f"Every pass would repeat the first, and {difference}."
        return Candidate(summary=summary, texts=texts, risk=risk)
    return Candidate(summary=summary, texts=texts, argument=_SAME_PASSES)


def remove_cache(run: Run, fix: RemoveCache) -> Candidate:
    cache = run.link_at(fix.site)
    if not cache.is_method:
        raise CannotEdit("the cache is not built by a method of a dataset")
    rewrite = Rewrite(run.program)
    rewrite.cut([cache])
    summary = f"Remove {cache.mention(run.program)}."
    argument = risk = None
    if not _is_in_memory(cache):
        risk = "In a run that gives the cache a file name, its files would no longer be used."
    elif endless := _endless_stage_before(run, cache):
        argument = (
            f"The data never ends, because of {endless.mention(run.program)}, so the cache is never"
            " complete and never read back."
        )
    elif take := _take_that_cuts_short(run, cache):
        argument = (
            f"The lengths are constants, and {take.mention(run.program)} always stops before the"
            " end, so the cache is never complete and never read back."
        )
    elif difference := run.why_passes_may_differ(cache):
        risk = (
            f"A complete cache repeats its first pass. Without it, passes may differ: {difference}."
        )
    else:
        argument = _SAME_PASSES
    return Candidate(
        summary=summary, texts=rewrite.texts(), argument=argument, risk=risk, saving=fix.saving
    )


def _is_in_memory(cache: Link) -> bool:
    """Return whether a cache has no file name in any run."""
    filename = find_argument(cache.call, "filename", 0)
    if filename is None:
        return True
    return isinstance(filename.value, cst.SimpleString) and not filename.value.evaluated_value


def _endless_stage_before(run: Run, cache: Link) -> Link | None:
    """Return a stage that makes a cache's input endless in every run."""
    try:
        for step in flow.upstream(run.program, cache):
            if not isinstance(step, Link) or step == cache:
                continue
            if _is_endless(step) and not step.optional_in:
                return step
            if step.name not in _KEEP_ENDLESS or (step.name == "repeat" and step.call.args):
                return None
    except CannotEdit:
        pass
    return None


def _take_that_cuts_short(run: Run, cache: Link) -> Link | None:
    """Return a `take` that is the cache's only reader, and stops before its end in every run."""
    nodes = run.nodes_of(cache)
    if len(nodes) != 1:
        return None
    takes = [node for node in run.topology.downstream(nodes[0]) if node.op == "Take"]
    if not takes:
        return None
    [source] = run.topology.inputs(takes[0])
    available, taken = run.length_of(source), run.length_of(takes[0])
    if available is None or taken is None or taken >= available:
        return None
    try:
        take = run.link_at(run.site_of(takes[0]))
        stretch = placement.find_stretch(run.program, cache, [take])
        steps = list(flow.upstream(run.program, take))
    except CannotEdit:
        return None
    # Any other stage may read ahead to the cache's end.
    if any(link.name not in (*_BATCHING, "cache", "take") for link in stretch.links):
        return None
    if any(handover.is_shared or handover.enters_branch for handover in stretch.handovers):
        return None
    for step in steps:
        if not isinstance(step, Link) or step.name in (*_ONE_FOR_ONE, "shuffle"):
            continue
        if step.optional_in or not dependencies.has_constant_arguments(run.program, step):
            return None
    return take


def _is_endless(link: Link) -> bool:
    if not link.is_method:
        names = link.document.imported_names(link.call.func)
        is_tensorflow = any(name.startswith("tensorflow") for name in names)
        return is_tensorflow and link.name in ("counter", "Counter", "random")
    if link.name != "repeat":
        return False
    count = find_argument(link.call, "count", 0)
    forever = map(cst.parse_expression, ("None", "-1"))
    return count is None or any(index.is_same(count.value, value) for value in forever)
