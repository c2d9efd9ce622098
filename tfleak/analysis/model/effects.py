"""What the common remedies do to a job's results, in the words that every fix uses for it.

A fix that can change what the job computes must say so, with the words "changes results" or
"change results". tests/analysis/test_effects.py checks that.
"""

from tfleak.analysis.model.arithmetic import BATCHES, INTERLEAVES, SHUFFLES

SMALLER_BATCH = "A smaller batch changes results in training."
SMALLER_BATCH_OR_DTYPE = "A smaller batch or dtype can change results."
PADDING = "Padding changes results unless it is masked."
DROPPING = "Dropping items changes results if later code reads them."


def of_shrinking(op: str) -> str:
    """Return a sentence on what a lower size argument does to this stage's elements, or ""."""
    if op in SHUFFLES:
        return "That changes results, since the examples are less well mixed."
    if op in INTERLEAVES:
        return "That changes results, since fewer inputs are mixed at a time."
    if op in BATCHES:
        return SMALLER_BATCH
    if op in ("Window", "GroupByWindow"):
        return "That changes results, since the elements are grouped differently."
    return ""
