"""Patterns that identify TensorFlow's native caches by the function names in a stack."""

from tfleak.analysis.model.lines import XLA
from tfleak.analysis.rules.rule import Case

# A cache that allocated more than this share of a line's memory may be behind the rest too.
_NOTABLE_SHARE = 0.1

ONEDNN = r"dnnl::|mkldnn::|Mkl\w+Primitive"
KERNELS = r"KernelAndDeviceOp::Init"  # This matches the kernels of single ops, not of functions.
TABLES = r"::lookup::"
RESOURCES = r"ResourceMgr::(LookupOrCreate|Create)"


def grows_in(case: Case, functions: str) -> bool:
    """Return whether the account rose, and was mostly allocated in functions that match."""
    return case.shape.has_risen and case.stacks.share(functions) >= case.policy.cause_share


def has_known_cache(case: Case) -> bool:
    """Return whether a notable share was allocated by XLA, oneDNN, a table or a named resource."""
    return case.stacks.share("|".join((XLA, ONEDNN, TABLES, RESOURCES))) > _NOTABLE_SHARE
