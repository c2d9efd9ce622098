"""The enums of a report. Each member compares and prints as its plain string."""

from enum import Enum, auto
from typing import Any


class _StrEnum(str, Enum):
    """A string enum whose `auto()` values are the names in lower case, with hyphens."""

    __str__, __repr__, __format__ = str.__str__, str.__repr__, str.__format__  # type: ignore[assignment]

    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return name.lower().replace("_", "-")


class Verdict(_StrEnum):
    """The overall diagnosis of a run or a finding. The worst comes first."""

    LEAK = auto()
    RETAINED = auto()
    ALLOCATOR = auto()
    HEALTHY = auto()
    INCONCLUSIVE = auto()


class Method(_StrEnum):
    """How a figure was obtained."""

    MEASURED = auto()
    ESTIMATED = auto()


class Role(_StrEnum):
    """What a tensor is for."""

    WEIGHTS = auto()
    OPTIMIZER = auto()
    ACTIVATIONS = auto()  # made by a layer
    INTERMEDIATES = auto()  # computed by an op outside any layer
    GRADIENTS = auto()
    WORKSPACE = auto()
    INPUT = auto()
    OTHER = auto()

    @property
    def noun(self) -> str:
        """The role as it is written in a sentence."""
        return "optimizer state" if self is Role.OPTIMIZER else str(self)


class Kind(_StrEnum):
    """The cause of a finding. The rule that reports a kind describes it, as does docs/causes.md."""

    PIPELINE_REBUILT = auto()
    ITERATORS_KEPT = auto()
    DATASETS_KEPT = auto()
    DATASETS_SAVED = auto()
    ENDLESS_CACHE = auto()
    GROWING_STAGE = auto()
    PIPELINE_VIEWS = auto()
    SHUFFLE_BUFFER = auto()
    PREFETCH_BUFFER = auto()
    CACHE = auto()
    UNFINISHED_CACHE = auto()
    TENSOR_SLICES = auto()
    GPU_TENSOR_SLICES = auto()
    READ_BUFFER = auto()
    PARALLEL_BUFFER = auto()
    INTERLEAVE_BUFFER = auto()
    WINDOW_BUFFER = auto()
    BATCH_BUFFER = auto()
    STAGE_BUFFER = auto()
    GRAPH_GROWTH = auto()
    OPEN_SESSIONS = auto()
    OPEN_PARTIAL_RUNS = auto()
    RETRACING = auto()
    TRACED_SHAPES = auto()
    FUNCTION_REBUILT = auto()
    KERNEL_CACHE = auto()
    SCALAR_CACHE = auto()
    KERAS_MODELS = auto()
    SAVED_MODELS = auto()
    KERAS_CALL_IN_LOOP = auto()
    OPEN_TAPE = auto()
    PY_FUNCTION_REBUILT = auto()
    GROWING_RESOURCE = auto()
    NAMED_RESOURCES = auto()
    GRADIENT_REGISTRY = auto()
    COMPILE_IN_LOOP = auto()
    XLA_SHAPES = auto()
    ONEDNN_CACHE = auto()
    INSIDE_TENSORFLOW = auto()
    PYTHON_RETENTION = auto()
    KERAS_HOARDING = auto()
    STORED_EXCEPTIONS = auto()
    PINNED_VIEWS = auto()
    BOUNDED_CONTAINER = auto()
    FILLED_CONTAINER = auto()
    PREALLOCATED = auto()
    GARBAGE_CYCLES = auto()
    OUTLIVES_DEL = auto()
    NOTEBOOK_OUTPUT = auto()
    LINE_GROWTH = auto()
    NATIVE_LEAK = auto()
    NATIVE_CACHE = auto()
    LIBRARY_POOL = auto()
    SHARED_SEGMENTS = auto()
    BFC_POOL = auto()
    GLIBC_ARENAS = auto()
    TCMALLOC_CACHE = auto()
    JEMALLOC_CACHE = auto()
    GPU_POOL = auto()
    PINNED_POOL = auto()
    CHILDREN_PILE_UP = auto()
    CHILD_PROCESSES = auto()
    PROCESS_GROWTH = auto()
    UNEXPLAINED = auto()
    POOL_EXHAUSTED = auto()
    LARGEST_AT_THE_END = auto()
    PREDICT_OUTPUTS = auto()
    SUMMARY_HISTOGRAM = auto()
    UNROLLED_LOOP = auto()
    BACKLOG = auto()
    MANY_INTERMEDIATES = auto()
    LARGE_PEAK = auto()
