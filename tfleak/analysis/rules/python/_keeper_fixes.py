"""Explains why each kind of keeper holds its memory, and how to make it release that."""

from tfleak.analysis.model.keepers import KeeperHistory
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import line_site
from tfleak.recording.events import Frame, Keeper
from tfleak.report import Kind
from tfleak.report.fix_wording import DROPPING
from tfleak.report.fixes import (
    Advice,
    BoundCache,
    Effect,
    Fix,
    InsertCall,
    KeepFewerItems,
    NewCall,
    Site,
    WrapExpression,
    Wrapper,
)
from tfleak.report.words import MIB, size

# Copying views that show less than this share of their arrays frees more than it costs.
_SMALL_VIEW_SHARE = 0.5
# Views are the fault only if their arrays are more than this share of the keeper's bytes.
_PINNED_SHARE = 0.5

_DEFAULT_MAXSIZE = 128  # as in `functools.lru_cache`
# A bounded cache may take this much, which is small beside TensorFlow itself...
_CACHE_BYTES = 32 * MIB
# ...and no more than this share of the items that it was seen with, or little would be saved.
_CACHE_SHARE = 1 / 8

_PLAIN_TYPES = ("array", "tensor", "bytes", "bytearray", "str", "float", "list", "tuple", "dict")

# pyplot's registry of open figures.
# https://github.com/matplotlib/matplotlib/blob/v3.9.0/lib/matplotlib/_pylab_helpers.py
_OPEN_FIGURES = "matplotlib._pylab_helpers.Gcf.figs"

# How to release each type of object that a library made.
_RELEASES: dict[str, Fix] = {
    "session": Advice("Close each session, or open it in a `with` statement, and do not store it."),
    "gradient tape": Advice(
        "Store the gradients, not the tape. A tape keeps every tensor that it recorded."
    ),
    "variable": Advice(
        "Create the variable once, before the loop, and update it with `assign`. That changes"
        " results if later code reads the earlier values.",
        effect=Effect.POSSIBLE,
    ),
    "tf.function": Advice("Create the `tf.function` once, before the loop."),
    "Keras model": Advice("Store each model's score or the path of its saved file, not the model."),
    "LogRecord": Advice(
        "Log text or numbers, not arrays or tensors: a log record keeps its arguments. Or keep only"
        " `record.getMessage()`."
    ),
    "mmap": Advice("Close each mapping when you have finished with it, and do not store it."),
    "SharedMemory": Advice(
        "Call `close()` and `unlink()` on each block when you have finished with it."
    ),
    "Figure": InsertCall(
        call=NewCall.CLOSE_FIGURE, remark="Do not store it either: closing does not empty it."
    ),
}


def kind_of(keeper: Keeper) -> Kind:
    """Return the kind of finding to report for a keeper that grows."""
    if keeper.link == "exception":
        return Kind.STORED_EXCEPTIONS
    if is_mostly_pinned(keeper):
        return Kind.PINNED_VIEWS
    is_keras = (keeper.reference.role or "").startswith("Keras")
    return Kind.KERAS_HOARDING if is_keras else Kind.PYTHON_RETENTION


def advise_on_keeper(
    process: Process, history: KeeperHistory, store: Frame | None
) -> tuple[list[str], Fix]:
    """Return the evidence and the fix for a keeper. `store` is the statement that adds to it."""
    keeper = history.keeper
    site = line_site(process, store) if store else None
    kind = kind_of(keeper)
    if kind is Kind.STORED_EXCEPTIONS:
        return [_exception_evidence(keeper)], drop_tracebacks(keeper, site)
    if kind is Kind.PINNED_VIEWS:
        return [pinned_evidence(keeper)], copy_slices(keeper, site)
    fix = _fix_for_library_objects(keeper)
    native_type = keepers.native_type(history)
    if native_type is None:
        return _payload_evidence(keeper), fix or _fix_for_own_objects(process, keeper, site)
    evidence = f"It is native memory, which `{native_type}` objects point to."
    return [evidence], fix or _fix_for_native_objects(process, keeper, site)


def _fix_for_native_objects(process: Process, keeper: Keeper, site: Site | None) -> Fix:
    """Return the fix for a keeper of the user's that has its memory in native blocks."""
    if keeper.items is None:
        # An arena, such as a protobuf message's, frees nothing until its owner is destroyed.
        return Advice(
            f"Replace `{keeper.reference.expression}` with a new object for each use, or every so"
            " often, and close the old one if it can be closed. Clearing it may not free native"
            " memory. That changes results if you still need what it has gathered.",
            effect=Effect.POSSIBLE,
        )
    if keeper.type == "lru_cache" or keeper.link in ("chain", "closure"):
        return _fix_for_own_objects(process, keeper, site)
    # Dropping a plain pointer, such as a `ctypes.c_void_p`, frees nothing.
    return Advice(
        f"Remove each item from `{keeper.reference.expression}` when you have finished with it,"
        f" and first call its close or free function if it has one. {DROPPING}",
        site=site,
        effect=Effect.POSSIBLE,
    )


def _exception_evidence(keeper: Keeper) -> str:
    example = ""
    if keeper.payload and keeper.payload.scope == "local":
        example = f": here {keepers.describe_reference(keeper.payload)}"
    return (
        "An exception keeps its traceback, and with it every local variable of the functions"
        f" that it passed through{example}."
    )


def _payload_evidence(keeper: Keeper) -> list[str]:
    """Return a sentence on where in the keeper the memory is, unless it is simply in the items."""
    if keeper.link == "key":
        return ["The memory is in its keys."]
    payload = keeper.payload
    if not payload or keeper.link == "chain" or payload.expression.endswith("[i]"):
        return []
    if payload.expression.startswith(keeper.reference.expression + "["):
        return [f"The memory is in `{payload.expression}`."]
    return [f"The memory is in {keepers.describe_reference(payload)}."]


def is_mostly_pinned(keeper: Keeper) -> bool:
    """Return whether the keeper's memory is mostly whole arrays kept alive by small views."""
    shows_little = keeper.shown_bytes < _SMALL_VIEW_SHARE * keeper.pinned_bytes
    return shows_little and keeper.pinned_bytes > _PINNED_SHARE * keeper.bytes


def pinned_evidence(keeper: Keeper) -> str:
    return (
        "A slice is a view, which keeps the whole array that it was cut from. These use"
        f" {size(keeper.shown_bytes)}, but keep {size(keeper.pinned_bytes)} alive."
    )


def copy_slices(keeper: Keeper, site: Site | None = None) -> Fix:
    """Return the fix for a keeper of views. `site` is the line that stores them, if known."""
    of_tensors = "tensor" in (keeper.payload_type, keeper.item_type, keeper.type)
    return WrapExpression(
        site=site,
        wrapper=Wrapper.COPY_TENSOR if of_tensors else Wrapper.COPY_ARRAY,
        destination=keeper.reference.expression,
        saving=keeper.pinned_bytes - keeper.shown_bytes,
    )


def drop_tracebacks(keeper: Keeper, site: Site | None) -> Fix:
    """Return the fix for a keeper of exceptions. `site` is the line that stores them, if known."""
    name = keeper.reference.expression
    return WrapExpression(site=site, wrapper=Wrapper.DROP_TRACEBACK, destination=name)


def keep_fewer_items(keeper: Keeper, site: Site | None, text: str, remark: str = "") -> Advice:
    """Return advice on a container, with what a patch needs if it is a list or dict."""
    if not keeper.type.lower().endswith(("list", "dict", "deque")):
        return Advice(text, site=site, effect=Effect.POSSIBLE, remark=remark)
    return KeepFewerItems(
        text,
        site=site,
        effect=Effect.POSSIBLE,
        remark=remark,
        container=keeper.reference.expression,
        cache_size=_cache_size(keeper),
        has_plain_items=(keeper.payload_type or keeper.item_type) in _PLAIN_TYPES,
    )


def _cache_size(keeper: Keeper) -> int:
    """Return a limit on a cache's items that saves most of its memory. It is a power of two."""
    items = keeper.items or 1
    affordable = _CACHE_BYTES * items / max(keeper.bytes, 1)
    limit = min(_DEFAULT_MAXSIZE, round(affordable), int(_CACHE_SHARE * items))
    return 1 << (max(limit, 1).bit_length() - 1)


def _fix_for_library_objects(keeper: Keeper) -> Fix | None:
    """Return the fix if the keeper belongs to a library, or holds objects that need releasing."""
    reference = keeper.reference
    if reference.scope == "library" and reference.expression.startswith(_OPEN_FIGURES):
        return InsertCall(call=NewCall.CLOSE_FIGURE, remark="pyplot keeps every figure until then.")
    if reference.expression == "threading._active":
        return Advice(
            "Let each thread end, and `cancel()` each timer. A thread keeps its arguments while it"
            " runs."
        )
    if keeper.item_type in ("method", "partial"):
        return Advice(
            f"Remove each from `{reference.expression}` when you have finished with it. A function"
            " keeps all that is bound to it."
        )
    if keeper.link == "library" and keeper.payload_type in _RELEASES:
        return _RELEASES[keeper.payload_type]
    if reference.scope == "library" and reference.expression.startswith("logging"):
        return Advice(
            "Log text or numbers, not arrays: a log record keeps its arguments. Or flush the"
            " handler."
        )
    if reference.scope in ("library", "native") or keeper.inside:
        if reference.scope == "library" and reference.owner:
            return _give_less(reference.owner)
        return _give_less(reference.expression)
    return None


def _give_less(name: str) -> Advice:
    """Return the fix for a library or a library's object, whose inside the user cannot change."""
    return Advice(
        f"Pass less data to `{name}`. If it can be closed, cleared or flushed, do that in the"
        " loop. That changes results if you still need what it has gathered.",
        effect=Effect.POSSIBLE,
    )


def _fix_for_own_objects(process: Process, keeper: Keeper, site: Site | None) -> Fix:
    """Return the fix for a keeper that the user's code fills, at `site` if that is known."""
    reference = keeper.reference
    name = f"`{reference.expression}`"
    where = f"at {site.location}" if site else f"in {name}"

    def may_change_results(text: str) -> Advice:
        return keep_fewer_items(keeper, site, text)

    if keeper.type == "lru_cache":
        return BoundCache(
            function=reference.expression, maxsize=_cache_size(keeper), effect=Effect.POSSIBLE
        )
    if keeper.link == "chain":
        return Advice(
            f"Drop each object's link to the one before once you have used it, so that {name} keeps"
            " only the latest."
        )
    if keeper.items is None:
        return may_change_results(
            f"Do not let {name} grow: write each part to a file, or keep a running total instead."
            f" {DROPPING}"
        )
    if keeper.link == "closure":
        return Advice(
            f"Store a result {where}, not a function or generator, which keeps every variable that"
            " it uses.",
            site=site,
        )
    if reference.scope == "default":
        return may_change_results(
            "Python makes a default value once, and every call shares it. Write"
            f" `{reference.expression}=None` and make a new one inside the function. That"
            " changes results if a call relies on what earlier calls stored."
        )
    if keeper.type.lower().endswith("dict"):
        return may_change_results(
            f"Remove the entries of {name} that you have finished with. If it is a cache, check"
            " that its keys really repeat, and bound it, as `functools.lru_cache(maxsize=...)`"
            f" does. {DROPPING}"
        )
    if reference.role == "Keras metric":
        return may_change_results(
            f"Keep running totals in `add_weight` variables instead of {name}, or empty it in"
            f" `{process.api.name('reset_state')}`, which changes results: the metric then covers"
            " one epoch, and not all of them."
        )
    if reference.role in ("Keras layer", "Keras model"):
        return may_change_results(
            f"Do not store tensors {where}. Return them from `call`, or keep only the latest."
            f" {DROPPING}"
        )
    if keeper.use == "joined":
        return may_change_results(
            "Write each item to a file, or reduce it to what you need before you store it. Your"
            f" code joins all of {name} into one array, so dropping items changes results."
        )
    store_less = f"Store only the number that you need in {name}, such as a mean."
    if reference.role == "Keras callback":
        alternatives = "Or empty it in `on_epoch_end`."
    else:
        alternatives = (
            "Or write the items to a file, remove them once you have used them, or keep the latest"
            " in a `collections.deque(maxlen=...)`."
        )
    return keep_fewer_items(keeper, site, store_less, remark=f"{alternatives} {DROPPING}")
