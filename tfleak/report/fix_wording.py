"""Writes a finding's fixes in English. This is the only place that does.

Each function here returns a phrase that begins in lower case, so that it can follow "Or". A fix
that can change what the job computes must say so with the words "changes results" or "change
results", which tests/analysis/test_effects.py checks.
"""

from collections.abc import Sequence

from tfleak.report.fixes import (
    AddSignature,
    Advice,
    AppendPrefetch,
    BoundCache,
    BuildOnCpu,
    CacheFlaw,
    CopyViews,
    DeleteReferrers,
    Effect,
    FeedPlaceholder,
    Fix,
    Hoist,
    Hoisted,
    InsertCall,
    LowerArgument,
    LowerCapacity,
    MoveStage,
    NewCall,
    RemoveArgument,
    RemoveCache,
    SetArgument,
    SetVariable,
    Site,
    Slicer,
    StreamData,
    WrapExpression,
    Wrapper,
)
from tfleak.report.words import size, upper_first

# Warnings that several fixes share. Rules use them in `Advice` too.
SMALLER_BATCH = "A smaller batch changes results in training."
SMALLER_BATCH_OR_DTYPE = "A smaller batch or dtype can change results."
PADDING = "Padding changes results unless it is masked."
DROPPING = "Dropping items changes results if later code reads them."

LAMBDA = "<lambda>"  # Python's name for one

_MAY_BE_SLOWER = "which may be slower and round differently."
_IF_NOT_PURE = "That changes results only if the same arguments can give a different answer."


def describe_fixes(fixes: Sequence[Fix]) -> str:
    """Return the paragraph that recommends these fixes, in their order."""
    text = ""
    is_sentence_open = False
    for fix in fixes:
        phrase = _phrase(fix)
        if is_sentence_open and fix.is_alternative:
            text += f", or {phrase}"
        else:
            if is_sentence_open:
                text += "."
            if text:
                text += " "
            text += f"Or {phrase}" if fix.is_alternative else upper_first(phrase)
        is_sentence_open = _is_brief(fix)
        if fix.remark:
            text += f". {fix.remark}" if is_sentence_open else f" {fix.remark}"
            is_sentence_open = False
    return f"{text}." if is_sentence_open else text


def _is_brief(fix: Fix) -> bool:
    """Return whether the fix's phrase has no full stop, so that an alternative can continue it."""
    match fix:
        case RemoveCache(flaw=CacheFlaw.FOLLOWS_REPEAT) | InsertCall(call=NewCall.MALLOC_TRIM):
            return True
        case SetVariable():
            return fix.tunes_allocator and fix.value is not None
    return False


def _phrase(fix: Fix) -> str:
    """Return the phrase for one fix. Every subclass of `Fix` needs a case here."""
    match fix:
        case Advice():
            return fix.text
        case MoveStage(site=Site(op="Cache")):
            return _move_cache(fix)
        case MoveStage():
            return _move_shuffle(fix)
        case RemoveCache():
            return _remove_cache(fix)
        case AppendPrefetch():
            return (
                f"end the pipeline with `.prefetch({fix.buffer_size})`{_cost(fix)}. TensorFlow then"
                " adds none of its own."
            )
        case CopyViews():
            return _copy_views(fix)
        case SetArgument():
            return _set_argument(fix)
        case LowerArgument():
            return _lower_argument(fix)
        case RemoveArgument():
            return f"remove `{fix.argument}`, since even 1 reads ahead."
        case LowerCapacity():
            return _lower_capacity(fix)
        case BoundCache():
            return (
                f"give `{fix.function}` a limit, such as"
                f" `functools.lru_cache(maxsize={fix.maxsize})`. If its arguments never repeat,"
                f" remove the cache. {_IF_NOT_PURE}"
            )
        case WrapExpression():
            return _wrap_expression(fix)
        case BuildOnCpu():
            return (
                'build the dataset under `with tf.device("CPU"):`, which keeps the data on the'
                " host."
            )
        case StreamData():
            return _stream_data(fix)
        case FeedPlaceholder():
            return (
                f"build the dataset from a `{fix.placeholder}`, and feed the array when you run the"
                " iterator's initializer."
            )
        case DeleteReferrers():
            return _delete_referrers(fix)
        case AddSignature():
            return _add_signature(fix)
        case Hoist():
            return _hoist(fix)
        case InsertCall():
            return _insert_call(fix)
        case SetVariable():
            return _set_variable(fix)
    raise TypeError(f"{type(fix).__name__} has no wording")


def mention(site: Site) -> str:
    """Name a call and its place, as in "`map` at train.py:12"."""
    return f"`{site.name}` at {site.location}"


def _called(fix: Fix) -> str:
    """Return the name of the function that is called at the fix's site."""
    return fix.site.name if fix.site else ""


def callee(site: Site | None) -> str:
    """Name the function that is meant at a site, by its place if the user gave it no name."""
    if site is None:
        return "that function"
    if site.name == LAMBDA:
        return f"the lambda at {site.location}"
    return f"`{site.name}`" if site.name else f"the function at {site.location}"


def _cost(fix: Fix) -> str:
    """Return a clause that gives the holder's size after the fix, or "" if that is unknown."""
    if fix.bytes_after is None:
        return ""
    return f", which takes {size(fix.bytes_after)}"


# Pipelines


def _moved_stages(fix: MoveStage, stage: str) -> str:
    """Name all the stages that move. `stage` is the name for the one that holds the memory."""
    if not fix.together:
        return stage
    is_meant = [site.node == fix.site.node for site in fix.together if fix.site]
    names = [f"`{site.name}`" for site in fix.together]
    names[is_meant.index(True)] = stage
    return f"{' and then '.join(names)}, in that order,"


def _move_shuffle(fix: MoveStage) -> str:
    moved = _moved_stages(fix, "the shuffle")
    text = (
        f"move {moved} before {mention(fix.anchor)}, where the elements are small: the same buffer"
        f" takes {size(fix.bytes_after or 0)} there."
    )
    if fix.effect is Effect.BATCHES:
        text += " That changes results: it then mixes examples, and not whole batches."
    return text


def _move_cache(fix: MoveStage) -> str:
    """Word the move of a cache: to a cheaper place, or to one where it can be completed."""
    if fix.bytes_after is not None:
        moved = _moved_stages(fix, "`cache()`")
        return (
            f"move {moved} before {mention(fix.anchor)}, where the same data takes"
            f" {size(fix.bytes_after)}{_effect_of_rerunning(fix)}."
        )
    # As an alternative, it follows the advice to remove the cache.
    cache = "it" if fix.is_alternative else "`cache()`"
    if fix.goes_after:
        text = f"move {cache} after {mention(fix.anchor)}, so that it is complete."
    else:
        text = f"move {cache} before {mention(fix.anchor)}."
    if fix.random_stage:
        text += f" That changes results if {mention(fix.random_stage)} is random."
    return text


def _remove_cache(fix: RemoveCache) -> str:
    match fix.flaw:
        case CacheFlaw.TOO_LARGE:
            return f"remove the cache{_effect_of_rerunning(fix)}."
        case CacheFlaw.NEVER_READ:
            return "remove the cache, which is never read back."
        case CacheFlaw.FOLLOWS_REPEAT:
            return "remove `cache()`"
        case CacheFlaw.ENDLESS_SOURCE:
            return "remove `cache()`: the cache of an endless source is never read back."


def _effect_of_rerunning(fix: MoveStage | RemoveCache) -> str:
    """Return a clause about a random stage that would run in every epoch, or "" if none would."""
    if fix.random_stage is None:
        return ""
    stage = mention(fix.random_stage)
    if fix.effect is Effect.POSSIBLE:
        return f", which changes results if {stage} is random"
    return f", which changes results: {stage} then varies in each epoch"


def _copy_views(fix: CopyViews) -> str:
    """Word a way to copy views. For a library's stage, it is one that leaves the library as is."""
    assert fix.site
    place, library = fix.site.location, fix.site.library
    if fix.slicer is Slicer.FROM_TENSOR_SLICES and library:
        text = (
            f"make {library} copy the slices, by running this before you build the pipeline:"
            " `tf.data.Dataset.from_tensor_slices = staticmethod(lambda x, name=None:"
            " tf.data.Dataset.from_tensors(x).unbatch())`."
        )
    elif fix.slicer is Slicer.FROM_TENSOR_SLICES:
        text = (
            f"slice with `tf.data.Dataset.from_tensors(x).unbatch()` at {place}, in place of"
            " `from_tensor_slices(x)`. It copies each slice."
        )
    elif fix.slicer is Slicer.FUNCTION and not library:
        text = (
            f"copy each slice that the function of {mention(fix.site)} returns, with"
            " `tf.raw_ops.DeepCopy(x=part)`. `tf.identity` does not copy."
        )
    else:
        text = (
            "copy the views before they are buffered, with a `map` that applies"
            " `tf.raw_ops.DeepCopy(x=part)` to each tensor of an element."
        )
    text += " The elements stay the same"
    if fix.bytes_after is not None:
        text += f", and the buffer takes {size(fix.bytes_after)}"
    return f"{text}."


def _stream_data(fix: StreamData) -> str:
    if fix.is_alternative:
        return "stream it with `from_generator`."
    return (
        "stream the data instead: `from_generator` over the arrays, or over"
        ' `np.load(path, mmap_mode="r")` to keep them on disk.'
    )


# Arguments


def _set_argument(fix: SetArgument) -> str:
    """Word a new value for an argument, with what that means for the particular call."""
    call = _called(fix)
    keyword = f"{fix.argument}={fix.value}"
    match fix:
        case SetArgument(site=Site(library=str())):
            return f"pass `{keyword}`."
        case SetArgument(site=Site(op="Shuffle" | "ShuffleAndRepeat")):
            written = f"shuffle({fix.value})" if call == "shuffle" else keyword
            return (
                f"use `{written}`{_cost(fix)} but changes results: the examples are less well"
                " mixed."
            )
        case SetArgument(site=Site(op="Cache")):
            # A later run reads an existing file, and never runs the stages before the cache.
            return (
                f"cache to disk with `cache({fix.value})`, and delete its files when the data"
                " changes."
            )
        case SetArgument(site=Site(name="prefetch_to_device")):
            return f"pass `{keyword}` to `{call}`{_cost(fix)}."
        case SetArgument(site=Site(op="Prefetch" | "CopyToDevice")):
            return (
                f"use `prefetch({fix.value})`{_cost(fix)}. That is enough to prepare the next step"
                " during this one."
            )
        case SetArgument(argument="buffer_size", value=int(byte_count)):  # of a file reader
            return (
                f"pass a smaller `buffer_size` (it is in bytes; `{as_shift(byte_count)}` is enough"
                " for a local disk)."
            )
        case SetArgument(argument="jit_compile", site=None):  # The line of `compile` is unknown.
            return f"pass `{keyword}` to the model's `compile`, {_MAY_BE_SLOWER}"
        case SetArgument(argument="jit_compile" | "experimental_compile"):
            return (
                f"turn off `{fix.argument}` in {callee(fix.site)} and in what it calls,"
                f" {_MAY_BE_SLOWER}"
            )
        case SetArgument(argument="experimental_is_anonymous"):
            return (
                f"pass `{keyword}` to `{call}`, so that each table is freed with its Python object."
            )
    return f"pass `{keyword}` to `{call}`."


def as_shift(number: int) -> str:
    """Write a power of two as a shift, such as "1 << 20", and any other number in digits."""
    exponent = number.bit_length() - 1
    return f"1 << {exponent}" if number == 1 << exponent else str(number)


def _lower_argument(fix: LowerArgument) -> str:
    match fix:
        case LowerArgument(argument="num_parallel_calls", site=Site(library=None)):
            return "pass a small fixed `num_parallel_calls`."
        case LowerArgument(argument="cycle_length", site=Site(library=None)):
            return "lower `cycle_length`, which changes results: fewer inputs are mixed at a time."
        case LowerArgument(effect=Effect.MIXING, site=Site(library=None)):
            return "use a smaller buffer, which changes results: the examples are less well mixed."
    return f"pass a smaller `{fix.argument}` to `{_called(fix)}`."


def _lower_capacity(fix: LowerCapacity) -> str:
    """Word a lower limit for a container, with its effect on that kind of container."""
    if fix.site:
        limit = f"the limit at {fix.site.location}"
    elif fix.argument:
        limit = f"`{fix.argument}`"
    else:
        limit = "its length"
    if fix.capacity is not None and fix.bytes_after is not None:
        limit += f" ({fix.capacity:,} would take {size(fix.bytes_after)})"

    if fix.container == "queue":
        return f"lower {limit}. Whatever fills it then waits for room, unless it uses `put_nowait`."
    if fix.container == "lru_cache":
        return f"lower {limit}. {_IF_NOT_PURE}"
    return f"lower {limit}, which changes results: whatever reads or samples it has less history."


# Expressions and functions


def _wrap_expression(fix: WrapExpression) -> str:
    """Word the conversion of a value to a tensor, to a copy, or to a bare exception."""
    if fix.wrapper is Wrapper.TO_TENSOR:
        value = (
            f"`{fix.destination}`" if fix.destination else f"what you give to {callee(fix.site)}"
        )
        return (
            f"pass {value} as a tensor, with `{fix.wrapper.value.format('...')}`, or keep it in a"
            " `tf.Variable`."
        )
    where = f"at {fix.site.location}" if fix.site else f"in `{fix.destination}`"
    if fix.wrapper is Wrapper.DROP_TRACEBACK:
        return (
            f"store `{fix.wrapper.value.format('error')}` {where}, and clear its `__context__` and"
            " `__cause__` if it has them. If you need the traceback, store"
            " `traceback.format_exc()`."
        )
    example = "piece" if fix.wrapper is Wrapper.COPY_TENSOR else "array[start:stop]"
    return (
        f"copy each slice before it is stored {where}, as in `{fix.wrapper.value.format(example)}`."
        " The whole array is then freed."
    )


def _delete_referrers(fix: DeleteReferrers) -> str:
    names = " and ".join(f"`{name}`" for name in fix.variables)
    if fix.of_dataset:  # The fixes for the stage itself follow.
        return f"to free it, delete {names} too. The rest of this advice makes it smaller."
    return (
        f"delete {names} too, or set it to `None`, once you have finished with it. If you need only"
        " a part of the data, keep a copy of that part."
    )


def _add_signature(fix: AddSignature) -> str:
    text = (
        f"give {callee(fix.site)} an `input_signature` with `None` for the dimensions of"
        f" `{fix.parameter}` that vary"
    )
    if fix.relaxing_option:
        text += f", or set `{fix.relaxing_option}=True`"
    return f"{text}."


# Each is formatted with the fields of the `Hoist`, and the `call` and `location` of its site.
_HOISTS = {
    Hoisted.CALL_RESULT: "call {call} once, before the loop, and reuse its result.",
    Hoisted.TF_FUNCTION: (
        "wrap {function} in `tf.function` once, outside the loop and outside any function that"
        " the loop calls, and pass what changes as tensor arguments."
    ),
    Hoisted.LIBRARY_FUNCTION: (
        "each call of {call} builds a new function. Make that call once, before the loop, if its"
        " result is always the same. Otherwise make it inside one `tf.function` that you create"
        " before the loop, and pass what changes as tensors."
    ),
    Hoisted.DATASET: (
        "build the dataset once, before the loop, and iterate over it in each {repetition}. Put"
        " what changes in a `tf.Variable` that the function reads, and `assign` to that."
    ),
    Hoisted.GENERATOR_DATASET: (
        "call `from_generator` once, before the loop. It calls your generator again for each pass,"
        " so the generator can pick up the new data itself."
    ),
    Hoisted.PY_FUNCTION: (
        "register the function once: call {call} inside a `tf.function` or dataset that you build"
        " before the loop. In eager code, call the function directly."
    ),
    Hoisted.CYCLE_MAKER: "make the function or dataset at {location} once, before the loop.",
    Hoisted.COMPILE: (
        "call {call} once, before the loop. To change the learning rate, assign to"
        " `model.optimizer.learning_rate`. Keep what else changes in a `tf.Variable`. That changes"
        " results if the loop needs a fresh optimizer, or other trainable layers, each time."
    ),
    Hoisted.SAVED_MODEL: (
        "load it once, before the loop. If only the weights change, restore them into that one with"
        " `tf.train.Checkpoint`. Otherwise load each in a process of its own."
    ),
    Hoisted.PIPELINE: (
        "build the dataset, the iterator and `get_next()` once, before the loop. In the loop, only"
        " run `iterator.initializer`."
    ),
    Hoisted.ITERATOR: (
        "make the iterator and call `get_next()` once, before the loop, and only run the result"
        " inside. To start the data again, use an initializable iterator and run its initializer."
    ),
    Hoisted.SAVER: (
        "create one `Saver` before the loop, and only call its `save` or `restore` inside. Give it"
        " `max_to_keep=None`, or it will delete the checkpoints that new savers left alone."
    ),
    Hoisted.VARIABLES: (
        "create the variables, and any optimizer, once, before the loop. To start afresh, run the"
        " initializers of both again."
    ),
    Hoisted.ASSIGN_OP: (
        "build the assign op once, before the loop, from a `{placeholder}`, and feed it the new"
        " value: `session.run(update, {{placeholder: value}})`."
    ),
    Hoisted.OPS: (
        "build these ops once, before the loop, with a `{placeholder}` for whatever changes, and"
        " only `session.run` them inside."
    ),
}


def _hoist(fix: Hoist) -> str:
    """Word a move out of a loop. Every member of `Hoisted` needs an entry in `_HOISTS`."""
    if fix.what is Hoisted.PIPELINE and fix.placeholder:
        return (
            "build the dataset, the iterator and `get_next()` once, before the loop, from a"
            f" `{fix.placeholder}`. In the loop, only feed the new data:"
            " `session.run(iterator.initializer, {placeholder: data})`."
        )
    return _HOISTS[fix.what].format(
        call=callee(fix.site),
        location=fix.site.location if fix.site else "that line",
        function="the lambda" if fix.function == LAMBDA else f"`{fix.function}`",
        placeholder=fix.placeholder,
        repetition=fix.repetition,
    )


# New calls and settings


def _insert_call(fix: InsertCall) -> str:
    """Word a new call, and where it goes. Every member of `NewCall` needs a case here."""
    call = f"`{fix.call.value}`"
    match fix.call:
        case NewCall.COLLECT if fix.site:
            return f"call {call} before you make each model, once the last one is dropped."
        case NewCall.COLLECT:
            return f"call {call} at the end of each pass of the loop."
        case NewCall.CLEAR_SESSION:
            return f"call {call} and `{NewCall.COLLECT.value}` before you make each model."
        case NewCall.MALLOC_TRIM:
            return f"call {call} after the phase that frees the memory"
        case NewCall.FINALIZE_GRAPH:
            return f"then call {call} before the loop, which makes any new op an error."
        case NewCall.CLOSE_FIGURE:
            return f"call {call} when you have saved each figure."
        case NewCall.STOP_AUTO_CLUSTERING:
            return f"stop XLA's auto-clustering, with {call}, {_MAY_BE_SLOWER}"


# How a variable helps, where its name does not say.
_PURPOSES = {
    "TF_ENABLE_ONEDNN_OPTS": (
        " so that tensors come straight from malloc (CPU ops may be slower, and round differently)"
    ),
    "MALLOC_MMAP_THRESHOLD_": " so that larger blocks return to the system when freed",
}


def _set_variable(fix: SetVariable) -> str:
    if fix.value is None:
        return f"unset `{fix.name}`, the variable that turned the pool on."
    setting = f"`{fix.name}={fix.value}`"
    if not fix.tunes_allocator:
        return f"set {setting} before TensorFlow is imported, {_MAY_BE_SLOWER}"
    return f"set {setting}{_PURPOSES.get(fix.name, '')}"
