"""Sets the size of a buffer or a batch, or the number of calls that run in parallel."""

import contextlib
from typing import NamedTuple

from tfleak.patches.candidate import Candidate
from tfleak.patches.pipelines import flow, restarts
from tfleak.patches.pipelines.flow import Link
from tfleak.patches.pipelines.recorded import Run, State
from tfleak.patches.pipelines.rewrite import Piece, Rewrite
from tfleak.patches.program import Program
from tfleak.recording.events.pipelines import FILE_READERS
from tfleak.report.fix_wording import as_shift, mention
from tfleak.report.fixes import AppendPrefetch, LowerArgument, RemoveArgument, SetArgument, Site
from tfleak.source import edits
from tfleak.source.document import CannotEdit


class _Size(NamedTuple):
    """The parameter that sets a call's size."""

    keyword: str
    position: int
    risk: str  # of a lower value


_BATCH_RISK = "The batches have another size, which changes the steps and the results of training."
_READ_AHEAD_RISK = (
    "It reads less far ahead, which changes results only if an earlier stage has state."
)
_READER_RISK = "Files are read in smaller pieces, which may be slower on a network."
_SCORING_RISK = "The batches have another size, which can change rounding and averaged metrics."
_SIZES = {
    "shuffle": _Size("buffer_size", 0, "The examples are less well mixed."),
    "prefetch": _Size("buffer_size", 0, _READ_AHEAD_RISK),
    "prefetch_to_device": _Size("buffer_size", 1, _READ_AHEAD_RISK),
    "batch": _Size("batch_size", 0, _BATCH_RISK),
    "padded_batch": _Size("batch_size", 0, _BATCH_RISK),
    "map": _Size("num_parallel_calls", 1, _READ_AHEAD_RISK),
    "interleave": _Size("cycle_length", 1, "Fewer inputs are mixed at a time."),
    "TFRecordDataset": _Size("buffer_size", 2, _READER_RISK),
    "TextLineDataset": _Size("buffer_size", 2, _READER_RISK),
    "FixedLengthRecordDataset": _Size("buffer_size", 4, _READER_RISK),
    "fit": _Size("batch_size", 2, _BATCH_RISK),
    "evaluate": _Size("batch_size", 2, _SCORING_RISK),
    "predict": _Size("batch_size", 1, _SCORING_RISK),
}
# Two calls at once still overlap, and take the least memory of any number that does.
_FEW_PARALLEL_CALLS = 2
# A lower `cycle_length` has no best value. This much lower saves most of its memory.
_CYCLE_DIVISOR = 4
# Reading less far ahead changes neither which files are read, nor an op's own random sequence.
_INDIFFERENT_TO_TIMING = (State.FILES, State.RANDOM, State.PURE_PYTHON, State.UNKNOWN_STAGE)


def resized(program: Program, site: Site, size: int) -> Candidate:
    """Return the edit that sets the size of the call at a site. It always has a risk."""
    if site.name not in _SIZES:
        raise CannotEdit(f"tfleak knows no size argument of `{site.name}`")
    # Keras builds stages below `fit`, but the call to change is the user's own.
    link = Link(*program.call_at(Site(site.file, site.line, site.name)))
    if site.name == "map" and not edits.find_argument(link.call, "num_parallel_calls", 1):
        raise CannotEdit(f"{mention(site)} has no `num_parallel_calls`")
    summary, texts = _with_size(program, link, str(size))
    return Candidate(summary=summary, texts=texts, risk=_SIZES[site.name].risk)


def _with_size(program: Program, link: Link, value: str) -> tuple[str, dict[str, str]]:
    """Return a summary of the edit, and the changed file."""
    keyword, position, _ = _SIZES[link.name]
    call = edits.with_argument(link.call, keyword, position, value)
    summary = f"Set `{keyword}` to {value} in {link.mention(program)}."
    return summary, {link.document.path: link.document.edited({link.call: call})}


def set_size(run: Run, fix: SetArgument) -> Candidate:
    """Return the edit that gives a shuffle, a prefetch or a file reader a smaller buffer."""
    link = run.link_at(fix.site)
    assert fix.site and isinstance(fix.value, int)
    if link.name not in _SIZES or _SIZES[link.name].keyword != fix.argument:
        raise CannotEdit(f"{mention(fix.site)} does not set the size of the buffer itself")
    is_reader = fix.site.op in FILE_READERS
    value = as_shift(fix.value) if is_reader else str(fix.value)
    summary, texts = _with_size(run.program, link, value)
    if is_reader:
        argument = "The size of a read buffer changes neither the records nor their order."
        return Candidate(summary=summary, texts=texts, argument=argument, saving=fix.saving)
    if link.name == "shuffle":
        risk = _SIZES[link.name].risk
        return Candidate(summary=summary, texts=texts, risk=risk, saving=fix.saving)
    return _reading_less_far(run, fix.site, summary, texts, fix.saving)


def append_prefetch(run: Run, fix: AppendPrefetch) -> Candidate:
    """Return the edit that ends a pipeline with a prefetch, in place of TensorFlow's own."""
    [feeder] = run.topology.inputs(run.node_at(fix.site))
    # The feeder is not the last stage if TensorFlow has fused later ones into it.
    consumed = {consumer.node for consumer in run.topology.consumers}
    later = run.topology.downstream(feeder)
    last = next((node for node in later if node.id in consumed), feeder)
    link = run.link_at(run.site_of(last))
    rewrite = Rewrite(run.program)
    rewrite.paste_after(link, [Piece(f".prefetch({fix.buffer_size})")])
    summary = f"Add `prefetch({fix.buffer_size})` after {link.mention(run.program)}."
    assert fix.site
    return _reading_less_far(run, fix.site, summary, rewrite.texts(), fix.saving)


def lower_size(run: Run, fix: LowerArgument) -> Candidate:
    """Return the edit that runs fewer calls of a `map` at once, or interleaves fewer inputs."""
    link = run.link_at(fix.site)
    assert fix.site
    if link.name not in ("map", "interleave"):
        raise CannotEdit(f"tfleak cannot tell which `{fix.argument}` would be small enough")
    node = run.node_at(fix.site)
    now = node.arguments.get(fix.argument) or 0
    if link.name == "interleave":
        summary, texts = _with_size(run.program, link, str(max(now // _CYCLE_DIVISOR, 1)))
        return Candidate(summary=summary, texts=texts, risk=_SIZES[link.name].risk)
    calls = 1 if now == _FEW_PARALLEL_CALLS else _FEW_PARALLEL_CALLS
    summary, texts = _with_size(run.program, link, str(calls))
    return _less_parallel(run, fix.site, summary, texts)


def remove_parallelism(run: Run, fix: RemoveArgument) -> Candidate:
    """Return the edit that makes an `interleave` sequential, so that it does not read ahead."""
    link = run.link_at(fix.site)
    assert fix.site
    if link.name != "interleave":
        raise CannotEdit(f"{mention(fix.site)} has no `{fix.argument}`")
    call = link.call
    # TensorFlow warns about `deterministic` in a sequential stage.
    for keyword, position in (("deterministic", 4), (fix.argument, 3)):
        call = edits.without_argument(call, keyword, position)
    summary = f"Remove `{fix.argument}` from {link.mention(run.program)}."
    texts = {link.document.path: link.document.edited({link.call: call})}
    cycle_length = run.node_at(fix.site).arguments.get("cycle_length") or 0
    if cycle_length <= 0:
        risk = "TensorFlow chooses `cycle_length` by the parallelism, so the order may change."
        return Candidate(summary=summary, texts=texts, risk=risk)
    return _less_parallel(run, fix.site, summary, texts)


def _less_parallel(run: Run, site: Site, summary: str, texts: dict[str, str]) -> Candidate:
    state = run.state_in_link(run.link_at(site), [State.FILES, State.PURE_PYTHON])
    if state:
        risk = f"The function's calls may run in another order, and {state}."
        return Candidate(summary=summary, texts=texts, risk=risk)
    return _reading_less_far(run, site, summary, texts, None)


def _reading_less_far(
    run: Run, site: Site, summary: str, texts: dict[str, str], saving: int | None
) -> Candidate:
    """Return a candidate for an edit that changes only how early the earlier stages run."""
    nodes = [run.node_at(site)]
    links = []
    # The source may show stages that other runs add. Where it cannot be followed, the recording
    # still has all the stages of this run.
    with contextlib.suppress(CannotEdit):
        link = run.link_at(site)
        nodes += run.nodes_of(link)
        for step in flow.upstream(run.program, link):
            if (
                isinstance(step, Link)
                and step.optional_in
                and step.name not in ("shuffle", "cache")
            ):
                links.append(step)
    states = [run.state_in_nodes(run.feeders(nodes), _INDIFFERENT_TO_TIMING)]
    states += [run.state_in_link(link, _INDIFFERENT_TO_TIMING) for link in links]
    states.append(restarts.why_restart_may_differ(run, nodes))
    state = next(filter(None, states), None)
    if state:
        risk = f"The earlier stages would run less far ahead of the job, and {state}."
        return Candidate(summary=summary, texts=texts, risk=risk, saving=saving)
    argument = (
        "The order of the elements is kept, and no earlier stage shares state with the job, so it"
        " does not matter how far ahead they are made."
    )
    return Candidate(summary=summary, texts=texts, argument=argument, saving=saving)
