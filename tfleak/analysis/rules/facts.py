"""States what was measured about growth whose cause no rule has proven.

Nothing here is a claim about the cause. A rule that knows where memory grows, but not why, gives
these facts and a next step that would tell more.
"""

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.model.lines import LineUsage, Place
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.rules import blocks
from tfleak.analysis.rules.rule import Case, Footprint
from tfleak.recording.events.kinds import ActivityKind
from tfleak.report.fixes import Advice, Effect, Fix
from tfleak.report.words import counted, size

_MAX_LISTED = 3  # things that one sentence names

# What one occurrence of each kind of repeated call is, for the kinds that can leave memory behind.
_OCCURRENCES: dict[ActivityKind, str] = {
    "trace": "trace",
    "graph-op": "graph op",
    "model": "Keras model",
    "compile": "`compile` call",
    "table": "lookup table",
    "saved-model": "SavedModel load",
    "session": "session",
    "py_function": "registered Python function",
    "enqueue": "`enqueue` call",
    "insert": "`insert` call",
    "fit": "`fit` call",
    "evaluate": "`evaluate` call",
    "predict": "`predict` call",
}


def describe(footprint: Footprint) -> list[str]:
    """Return sentences on what the memory is, who allocated it, and what else repeats."""
    case = footprint.main_case
    sentences = []
    if case.account.line:
        sentences += _describe_contents(case) + blocks.describe(case)
        sentences += _describe_garbage(case, case.account.line)
    elif case.account.stage:
        sentences += _describe_instances(case, case.account.stage)
    sentences += _describe_repeats(case)
    sentences += _describe_other_growth(case)
    return sentences + remedies.describe_useless_calls(case.process)


def next_steps(footprint: Footprint) -> list[Fix]:
    """Return experiments that would narrow down the cause, and a way to live with the growth."""
    case = footprint.main_case
    steps: list[Fix] = []
    has_garbage = case.account.line and _garbage_bytes(case, case.account.line)
    if has_garbage and not remedies.find_gc_call(case.process):
        steps.append(Advice("Run with `--try gc`, to see how much the collector frees."))
    steps += _steps_from_stacks(case)
    call = case.account.call
    if call and call.frames:
        text = (
            f"Repeat {case.process.locations.of_call(call)} by itself in a small script. If memory"
            " still grows, look for a way to close or reuse what that call creates, or upgrade its"
            " library. If not, check the calls that receive its result."
        )
        steps.append(Advice(text))
    else:
        text = (
            "Bisect the loop: remove half of its work and run again, until one call is left. That"
            " changes results, so do it only as a test."
        )
        steps.append(Advice(text, effect=Effect.OTHER))
    steps.append(Advice("Meanwhile, run this part in a child process that you restart."))
    return steps


def _steps_from_stacks(case: Case) -> list[Fix]:
    """Return the next step that the native stacks suggest, if they agree on an origin."""
    kernel, function = blocks.allocating_kernel(case), blocks.allocating_function(case)
    # The bytes of string tensors are outside their buffers, and the kernel allocates them itself.
    if kernel and (case.has_tensors or (function and kernel in function.function)):
        text = (
            f"Find what stores the tensors that `{kernel}` makes, such as a queue, a staging area,"
            " a `TensorArray` or a variable with a new name."
        )
    elif function and not function.function.startswith("0x"):
        text = (
            f"Look up `{function.function}` in its library's source and bug reports, to learn what"
            " should free its memory."
        )
    else:
        return []
    return [Advice(text)]


def _describe_contents(case: Case) -> list[str]:
    """Say what kind of memory the line has, and which TensorFlow op allocated it if one did."""
    if not case.allocated_by_tensorflow:
        return []
    what = "in tensors" if case.has_tensors else "outside tensors' own buffers"
    kernel = blocks.allocating_kernel(case)
    origin = f", and was allocated by the op kernel `{kernel}`" if kernel else ""
    return [f"Most of it is {what}{origin}."]


def _garbage_bytes(case: Case, line: LineUsage) -> int:
    """Return the most of the line's memory that was seen as garbage, if it is worth a mention."""
    garbage = case.process.heap.garbage
    if not garbage:
        return 0
    seen = max(bytes_from(keeper, line) for _, keeper in garbage.sightings)
    return seen if seen >= case.policy.mention_share * line.peak else 0


def _describe_garbage(case: Case, line: LineUsage) -> list[str]:
    dead = _garbage_bytes(case, line)
    if not dead:
        return []
    return [f"At one time, {size(dead)} of it was in Python objects that nothing could reach."]


def _describe_instances(case: Case, usage: StageUsage) -> list[str]:
    """Say how many datasets the stage's line has built, and how many Python still has."""
    censuses = case.process.timeline.censuses.get(usage.node.id)
    if not censuses:
        return []
    _, last = censuses[-1]
    if last.made < case.policy.fewest_rises:
        return []
    most_alive = max(census.alive for _, census in censuses)
    text = (
        f"This line has built {last.made:,} datasets, and Python had at most"
        f" {max(most_alive, 1):,} at a time."
    )
    if usage.capacity and usage.capacity.bytes:
        text += f" One needs {size(usage.capacity.bytes / usage.copies)}."
    return [text]


def _describe_repeats(case: Case) -> list[str]:
    """List the calls that recurred while the memory rose, those on its own line first."""
    repeated_calls = case.repeated(*_OCCURRENCES)
    # Each line is named once: for its `predict`, say, and not for the traces that this makes.
    repeated_calls.sort(key=lambda repeated: repeated.kind == "trace")
    by_place: dict[Place, RepeatedCall] = {}
    for repeated in case.calls_at_line(repeated_calls) + repeated_calls:
        by_place.setdefault(repeated.place, repeated)
    phrases = [_describe_repeat(case, repeated) for repeated in by_place.values()][:_MAX_LISTED]
    if not phrases:
        return []
    return [f"Over the same time there were {', '.join(phrases)}. That may be unrelated."]


def _describe_repeat(case: Case, repeated: RepeatedCall) -> str:
    occurrences = counted(repeated.count, _OCCURRENCES[repeated.kind])
    return f"{occurrences} at {case.process.locations.line(repeated.frame)}"


def _describe_other_growth(case: Case) -> list[str]:
    """Return sentences about other things that grow too: the graph, datasets or iterators."""
    process = case.process
    sentences = []
    nodes = process.timeline.graph_nodes
    if process.graph_grows:
        sentences.append(f"The graph grows too, from {nodes[0]:,} to {max(nodes):,} nodes.")
    for instances in case.breakdown.live_instances(process)[:1]:
        things = "iterators" if instances.are_iterators else "datasets"
        location = process.locations.of_call(instances.call)
        sentences.append(f"{instances.alive:,} {things} made at {location} still exist.")
    return sentences
