"""Events about who holds memory, on the host and on GPUs.

A holder is anything that memory is attributed to: a line of code, a dataset or a native library.
"""

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from tfleak.recording.events.common import Frame, UserText

# A BFC pool keeps 8 bytes of RAM for each 256 bytes that it has reserved, to find a chunk by its
# address. See AllocationRegion in xla/tsl/framework/bfc_allocator.h.
POOL_BYTES_PER_INDEX_BYTE = 32


@dataclass
class Line:
    """A holder that is a line of the user's code, reached by one call path."""

    id: int
    frames: List[Frame]  # innermost first


@dataclass
class Reserve:
    """A holder that is the memory which a native library has mapped for its own allocator."""

    id: int
    library: UserText  # its package, or else its file's name


@dataclass
class Views:
    """The slices that a stage has kept which share the buffer of a larger tensor, their parent."""

    maker: int  # the holder that did the slicing
    pinned: int  # the parents that only views keep alive now
    pinned_bytes: int  # their size, which is part of the stage's bytes
    used_bytes: int  # the size of the views that it keeps now
    # The rest are totals of all that the stage has taken in.
    elements: int
    view_bytes: int
    parents: int
    parent_bytes: int
    parent_bytes_by_view: int  # counts a parent once for each element that has a view of it


@dataclass
class Holding:
    """The memory of one holder, valid until its next Holding.

    The peaks are the highest values since the previous sample. A line's `peak_bytes` is above its
    `bytes` only for a spike: a peak between two samples that is well above the line's earlier ones.
    """

    holder: int
    device: str
    method: str  # measured or estimated
    bytes: int
    peak_bytes: int
    elements: Optional[int] = None
    peak_elements: Optional[int] = None
    element_bytes: Optional[int] = None  # mean size of what it has taken in
    foreign_share: float = 0.0  # of that, the part that the ledger did not see and `bytes` lacks
    stage_peak_bytes: Optional[int] = None  # of all its stage's nodes at once, on the first of them
    overhead: Optional[int] = None  # a stage's bookkeeping, beside `bytes`
    iterators: int = 0
    peak_iterators: int = 0
    iterators_made: int = 0
    views: Optional[Views] = None
    # Of a line's bytes: tensors' data, and all else that TensorFlow or Keras allocated.
    tensor_bytes: Optional[int] = None
    framework_bytes: Optional[int] = None
    kernels: Optional[int] = None  # that a line has added to the cache of eager execution
    room: Optional[int] = None  # in a line's mappings, beside `bytes`: not resident yet
    detached: Optional[int] = None  # of its bytes: segments that it closed and did not unlink
    coarse: Optional[int] = None  # of its bytes: sampled while the ledger's detail was off


@dataclass
class Device:
    """Maps one of TensorFlow's device names to a physical GPU."""

    name: str  # such as GPU:0
    ordinal: int  # CUDA's
    uuid: Optional[UserText] = None


@dataclass
class Pool:
    """The state of a GPU's memory pool, valid until its next Pool."""

    device: str
    live: int
    peak: int  # since the previous sample
    reserved: Optional[int] = None
    limit: Optional[int] = None
    by_holder: bool = False  # Holdings on this device divide it up
    # The most optional workspace since the previous sample. It is not in `live` or `peak`.
    workspace: Optional[int] = None


@dataclass
class LargeAllocation:
    """One allocation that raised a peak, with the libraries' frames below the user's line."""

    bytes: int
    frames: List[Frame]  # innermost first, with no source


@dataclass
class Part:
    """A share of a Peak or a Shortage.

    It is either similar tensors of one layer and role, or all other memory of a line or a stage.
    """

    bytes: int
    role: str  # weights, optimizer, activations, gradients, workspace, input or other
    count: Optional[int] = None
    layer: Optional[UserText] = None
    op: Optional[UserText] = None
    shape: Optional[List[int]] = None
    dtype: Optional[str] = None
    frame: Optional[int] = None  # an index into the event's frames
    stage: Optional[int] = None  # a holder's id
    # blocks (large, and not tensors), rounding (a pool's), rest (too small to list), xla (a block
    # that could not be split), in-xla, or xla-gaps (what is left of a block that could)
    kind: Optional[str] = None
    largest: Optional[LargeAllocation] = None  # known only if a thread with Python frames made it


@dataclass
class Peak:
    """The tensors and large blocks that were live at a device's fullest moment so far."""

    device: str
    step: int  # the step by which the peak was reached
    parts: List[Part]
    frames: List[Frame]


@dataclass
class Shortage:
    """A pool could not meet a request. The figures are from that moment."""

    device: str
    requested: int
    live: int
    limit: Optional[int]
    line: Optional[int]  # the id of the Line that made the request
    holders: Dict[str, int]  # by id, from an agent that wrote no parts
    reserved: Optional[int] = None
    request: List[Part] = field(default_factory=list)  # one tensor, or what is in XLA's block
    parts: List[Part] = field(default_factory=list)
    frames: List[Frame] = field(default_factory=list)
