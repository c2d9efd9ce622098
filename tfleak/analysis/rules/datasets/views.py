"""A rule about stages whose elements are views, which keep larger tensors alive."""

import math
from dataclasses import replace
from functools import partial

from tfleak.analysis.model.libraries import innermost_location
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.model.views import ViewUsage
from tfleak.analysis.rules.datasets._stages import library_evidence, stage_location
from tfleak.analysis.rules.rule import (
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    rule,
    stage_site,
)
from tfleak.recording.events import Node
from tfleak.recording.events.pipelines import MAPS, SHUFFLES
from tfleak.report import Kind
from tfleak.report.fix_wording import DROPPING
from tfleak.report.fixes import Advice, CopyViews, Effect, Fix, Site, Slicer
from tfleak.report.words import counted, roughly, size

# Copying is worth the trouble only if the parents are this many times the views.
_MIN_WASTE_FACTOR = 1.4
# Views have outlived a buffer if this many times what it has room for are still alive.
_OUTLIVED_FACTOR = 2
# A buffer's last few elements are always still in use by the stages after it.
_ELEMENTS_IN_TRANSIT = 1024


@rule(
    Kind.PIPELINE_VIEWS,
    cause="A buffer holds slices, and each keeps a whole tensor alive.",
    fix="Copy the slices.",
    supersedes=(
        Kind.SHUFFLE_BUFFER,
        Kind.PREFETCH_BUFFER,
        Kind.CACHE,
        Kind.PARALLEL_BUFFER,
        Kind.WINDOW_BUFFER,
        Kind.BATCH_BUFFER,
    ),
)
def pipeline_views(case: Case) -> Explanation | None:
    usage = case.account.stage
    if not (usage and usage.views) or _waste_factor(usage, usage.views) < _MIN_WASTE_FACTOR:
        return None
    describe = partial(_describe, usage, usage.views)
    if _views_outlive_the_buffer(usage, usage.views):
        return Explanation(Strength.ALONGSIDE, describe)
    ceiling = math.inf if usage.node.op == "Cache" and usage.ceiling is None else usage.ceiling
    return Explanation(Strength.ALONGSIDE, describe, ends=True, ceiling=ceiling)


def _waste_factor(usage: StageUsage, views: ViewUsage) -> float:
    """Return how many times more the stage holds, now or when full, than copies would take."""
    now = views.bytes_at_peak / _bytes_of_copies_at_peak(views)
    when_full = _bytes_of_copies_when_full(usage, views)
    if usage.ceiling and when_full and not _views_outlive_the_buffer(usage, views):
        return max(now, usage.ceiling / when_full)
    return now


def _bytes_of_copies_at_peak(views: ViewUsage) -> float:
    other_data = max(views.bytes_at_peak - views.at_peak.pinned_bytes, 0)
    return max(views.at_peak.used_bytes + other_data, 1)


def _bytes_of_copies_when_full(usage: StageUsage, views: ViewUsage) -> int | None:
    if not (usage.capacity and usage.capacity.elements):
        return None
    return usage.capacity.elements * views.element_bytes


def _views_outlive_the_buffer(usage: StageUsage, views: ViewUsage) -> bool:
    """Return whether far more of the stage's views are alive than it has held elements."""
    if not usage.counted_elements:
        return False
    most = _OUTLIVED_FACTOR * usage.counted_elements + _ELEMENTS_IN_TRANSIT
    return views.at_peak.used_bytes > most * views.element_bytes


def _describe(usage: StageUsage, views: ViewUsage, footprint: Footprint) -> Description:
    process = footprint.main_case.process
    makers = _find_makers(process, views)
    made_by = " and ".join(_mention_maker(process, maker) for maker in makers)
    evidence = [
        (
            f"Its elements contain views, made by {made_by or 'an earlier stage'}. A view shares"
            " the memory of the tensor that it was sliced from, and keeps all of it alive."
        ),
        (
            f"The views use {size(views.at_peak.used_bytes)}, but keep"
            f" {size(views.at_peak.pinned_bytes)} alive: {counted(views.at_peak.pinned, 'tensor')}"
            f" of {size(views.parent_size)} on average."
        ),
    ]
    fixes: list[Fix] = []
    bytes_after = saving = None
    if _views_outlive_the_buffer(usage, views):
        evidence.append(
            f"`{usage.name}` has held at most {usage.counted_elements:,} elements, so most of these"
            " views have left it. What keeps them now is unknown."
        )
        text = f"Find what stores the elements after this stage, and keep fewer. {DROPPING}"
        fixes.append(Advice(text, effect=Effect.POSSIBLE))
    else:
        evidence += _shuffle_evidence(usage, views)
        bytes_after = _bytes_of_copies_when_full(usage, views)
        if bytes_after and usage.ceiling:
            saving = usage.ceiling - bytes_after
    for maker in makers:
        fixes.append(CopyViews(site=stage_site(process, maker), slicer=_slicer_of(maker)))
    if len(makers) == 1:
        fixes[-1] = replace(fixes[-1], bytes_after=bytes_after, saving=saving)
    if not makers:
        fixes.append(CopyViews(site=stage_site(process, usage.node), slicer=Slicer.UNKNOWN))

    where = "that TensorFlow added after" if usage.stage.added_by_tensorflow else "at"
    location = stage_location(process, usage)
    return Description(
        summary=(
            f"{usage.name} {where} {location} keeps whole tensors through views: it holds"
            f" {footprint.describe_size()}"
        ),
        starts_with_name=True,
        evidence=evidence + library_evidence(usage),
        fixes=fixes,
        states_size=True,
        call=usage.stage.call,
        stage=usage,
    )


def _shuffle_evidence(usage: StageUsage, views: ViewUsage) -> list[str]:
    """Return a sentence on why a shuffle grows after it is full, if its views share parents."""
    sharing = round(views.views_per_parent)
    if usage.node.op not in SHUFFLES or sharing < 2:
        return []
    return [
        f"About {roughly(sharing):,} elements share each tensor, which is freed only when the last"
        " of them has been drawn. So the shuffle can grow like a leak long after its buffer is"
        " full, and then levels off."
    ]


def _find_makers(process: Process, views: ViewUsage) -> list[Node]:
    """Return the stages that made the views, with one for each line."""
    topology = process.topology
    makers: dict[Site, Node] = {}
    for holder in views.makers:
        node = topology.find_node(topology.holder_nodes.get(holder))
        if node:
            makers.setdefault(stage_site(process, node), node)
    return list(makers.values())


def _slicer_of(maker: Node) -> Slicer:
    return Slicer.FUNCTION if maker.op in MAPS else Slicer.FROM_TENSOR_SLICES


def _mention_maker(process: Process, maker: Node) -> str:
    """Name the stage that slices. A `from_tensor_slices` may have been passed, and not called."""
    call = process.call_of(maker)
    name = "map" if maker.op in MAPS else "from_tensor_slices"
    location = process.locations.of_call(call)
    if in_library := innermost_location(call):
        return f"`{name}` at {in_library}, under {location}"
    if call.library:
        return f"{call.library}'s `{name}`, under {location}"
    return f"`{name}` at {location}"
