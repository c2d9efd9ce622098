"""Finds memory that is a large share of a job's peak, although it does not grow with the steps.

A peak can be over between two samples, so it is in no account, and no rule sees it. Each is offered
to the arbiter as a candidate, which becomes a finding unless another fault explains it.

    moment         what was live at the peak, and what the job's steps usually hold
    known_causes   the peaks whose cause the recording proves
    backlogs       memory that built up while a loop ran, and drained before it ended
    intermediates  many like tensors that were alive at once
    unexplained    any other line that is far above the job's step and its data
"""

from collections.abc import Sequence

from tfleak.analysis.arbiter import Judgement
from tfleak.analysis.arbiter.peaks import LargePeak
from tfleak.analysis.large_peaks import backlogs, intermediates, known_causes, unexplained
from tfleak.analysis.large_peaks.moment import Moment
from tfleak.report import Kind, Run

# The cause and the fix of each kind, for docs/causes.md.
KINDS = {
    Kind.PREDICT_OUTPUTS: (
        "`predict` keeps every batch's output, and then joins them.",
        "Call `predict_on_batch` in a loop.",
    ),
    Kind.SUMMARY_HISTOGRAM: (
        "A TensorBoard histogram makes one float64 for each value and bucket.",
        "Set `histogram_freq=0`, or log a sample.",
    ),
    Kind.UNROLLED_LOOP: (
        "Tracing unrolls a Python loop into the graph.",
        "Loop over `tf.range` or a dataset.",
    ),
    Kind.BACKLOG: (
        "A line's results pile up in front of a slower loop.",
        "Give the queue a limit.",
    ),
    Kind.MANY_INTERMEDIATES: (
        "Many intermediate tensors are alive at once, as under a gradient tape.",
        "Keep the loop off the tape.",
    ),
    Kind.LARGE_PEAK: (
        "One line takes much of the peak, for an unknown reason.",
        "Check that it needs so much at once.",
    ),
}


def find(judgements: Sequence[Judgement], run: Run) -> list[LargePeak]:
    """Return the large peaks of each memory space, those with a known cause first."""
    candidates = []
    for judgement in judgements:
        if judgement.breakdown.space.has_lines:
            moment = Moment(judgement.breakdown, run)
            candidates += known_causes.find(moment)
            candidates += backlogs.find(moment)
            candidates += intermediates.find(moment)
            candidates += unexplained.find(moment)
    return candidates


__all__ = ["KINDS", "find"]
