"""Explains why each kind of keeper holds its memory, and how to make it release that."""

from tfleak.analysis.model import effects
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import keepers
from tfleak.recording.events import Frame, Keeper
from tfleak.report import Kind
from tfleak.report.words import size

# Copying views that show less than this share of their arrays frees more than it costs.
_SMALL_VIEW_SHARE = 0.5
# Views are the fault only if their arrays are more than this share of the keeper's bytes.
_PINNED_SHARE = 0.5

_RELEASES = {
    "session": "Close each session, or open it in a `with` statement, and do not store it.",
    "gradient tape": (
        "Store the gradients, not the tape. A tape keeps every tensor that it recorded."
    ),
    "variable": (
        "Create the variable once, before the loop, and update it with `assign`. That changes"
        " results if later code reads the earlier values."
    ),
    "tf.function": "Create the `tf.function` once, before the loop.",
    "Keras model": "Store each model's score or the path of its saved file, not the model.",
    "LogRecord": (
        "Log text or numbers, not arrays or tensors: a log record keeps its arguments. Or keep only"
        " `record.getMessage()`."
    ),
    "mmap": "Close each mapping when you have finished with it, and do not store it.",
    "SharedMemory": "Call `close()` and `unlink()` on each block when you have finished with it.",
    "Figure": "Call `plt.close(figure)` when you have saved each figure.",
}


def kind_of(keeper: Keeper) -> Kind:
    """Return the kind of finding to report for a keeper that grows."""
    if keeper.link == "exception":
        return Kind.STORED_EXCEPTIONS
    if is_mostly_pinned(keeper):
        return Kind.PINNED_VIEWS
    is_keras = (keeper.reference.role or "").startswith("Keras")
    return Kind.KERAS_HOARDING if is_keras else Kind.PYTHON_RETENTION


def advise(process: Process, keeper: Keeper, store: Frame | None) -> tuple[list[str], str]:
    """Return the evidence and the fix for a keeper. `store` is the statement that adds to it."""
    name = f"`{keeper.reference.expression}`"
    kind = kind_of(keeper)
    where = f" at {process.places.line(store)}" if store else f" in {name}"
    if kind is Kind.STORED_EXCEPTIONS:
        fix = f"Store text{where}, not the exception: `repr(error)` or `traceback.format_exc()`."
        return [_exception_evidence(keeper)], fix
    if kind is Kind.PINNED_VIEWS:
        return [pinned_evidence(keeper)], copy_fix(keeper, where)
    return _payload_evidence(keeper), _fix(process, keeper, name, where)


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
        "A slice is a view, which keeps the whole array that it was cut from: these show "
        f"{size(keeper.shown_bytes)} and keep {size(keeper.pinned_bytes)}."
    )


def copy_fix(keeper: Keeper, where: str) -> str:
    of_tensors = "tensor" in (keeper.payload_type, keeper.item_type, keeper.type)
    copy = "`piece.numpy().copy()`" if of_tensors else "`array[start:stop].copy()`"
    return (
        f"Copy each slice before it is stored{where}, as in {copy}. The whole array is then freed."
    )


def _fix(process: Process, keeper: Keeper, name: str, where: str) -> str:
    reference = keeper.reference
    if reference.scope == "library" and reference.expression.startswith("matplotlib"):
        return _RELEASES["Figure"] + " pyplot keeps every figure until then."
    if reference.expression == "threading._active":
        return (
            "Let each thread end, and `cancel()` each timer. A thread keeps its arguments while it"
            " runs."
        )
    if keeper.item_type in ("method", "partial"):
        return (
            f"Remove each from {name} when you have finished with it. A function keeps all that is"
            " bound to it."
        )
    if keeper.link == "library" and keeper.payload_type in _RELEASES:
        return _RELEASES[keeper.payload_type]
    if reference.scope == "library" and reference.expression.startswith("logging"):
        return (
            "Log text or numbers, not arrays: a log record keeps its arguments. Or flush the"
            " handler."
        )
    if reference.scope in ("library", "native") or keeper.inside:
        owner = reference.owner or reference.expression
        return (
            f"`{owner}` keeps what it is given. Give it only what it needs, and call its close, "
            "clear or flush method in the loop, or make a new one. That changes results if you "
            "still need what it has gathered."
        )
    if keeper.type == "lru_cache":
        return (
            f"Give {name} a limit, such as `functools.lru_cache(maxsize=128)`. If its arguments "
            "never repeat, remove the cache. That changes results only if the function can give "
            "another answer when it runs again."
        )
    if keeper.link == "chain":
        return (
            f"Drop each object's link to the one before once you have used it, so that {name} keeps"
            " only the latest."
        )
    if keeper.items is None:
        return (
            f"Do not let {name} grow: write each part to a file, or keep a running total instead."
            f" {effects.DROPPING}"
        )
    if keeper.link == "closure":
        return (
            f"Store a result{where}, not a function or generator, which keeps every variable that"
            " it uses."
        )
    if reference.scope == "default":
        return (
            "Python makes a default value once, and every call shares it. Write"
            f" `{reference.expression}=None` and make a new one inside the function. That"
            " changes results if a call relies on what earlier calls stored."
        )
    if keeper.type.lower().endswith("dict"):
        return (
            f"Remove the entries of {name} that you have finished with. If it is a cache, check"
            " that its keys really repeat, and bound it, as `functools.lru_cache(maxsize=...)`"
            f" does. {effects.DROPPING}"
        )
    if reference.role == "Keras metric":
        return (
            f"Keep running totals in `add_weight` variables instead of {name}, or empty it in"
            f" `{process.api.name('reset_state')}`, which changes results: the metric then covers"
            " one epoch, and not all of them."
        )
    if reference.role in ("Keras layer", "Keras model"):
        return (
            f"Do not store tensors{where}. Return them from `call`, or keep only the latest."
            f" {effects.DROPPING}"
        )
    if keeper.use == "joined":
        return (
            f"Your code joins all of {name} into one array, so dropping items changes results."
            " Write each to a file, or reduce it to what you need before you store it."
        )
    store_less = (
        f"{where[1].upper()}{where[2:]}, store only the number that you need, such as a mean"
    )
    if reference.role == "Keras callback":
        return f"{store_less}. Or empty {name} in `on_epoch_end`. {effects.DROPPING}"
    return (
        f"{store_less}. Or write the items to a file, empty {name} once you have used them, or"
        f" keep the latest in a `collections.deque(maxlen=...)`. {effects.DROPPING}"
    )
