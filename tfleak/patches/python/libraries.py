"""Finds values that a library may change by itself, with no write in the job's own source."""

import libcst as cst

from tfleak.patches.program import Program
from tfleak.source import callers, index, writes
from tfleak.source.flow import function_name
from tfleak.source.origins import Layers, origins_of
from tfleak.source.uses import Use

# What these give, if it can be a key at all, is a number, a string or the like.
_GIVE_VALUES = (
    *("numpy.", "math.", "random.", "json.", "string.", "re.", "os.", "time.", "datetime."),
    *("pathlib.", "urllib.parse.", "zlib.", "struct.", "uuid.", "operator.", "statistics."),
)
# These keep no hold on the arrays that they give.
_GIVE_OWN_ARRAYS = (
    *("numpy.", "tensorflow.", "tensorflow_", "keras.", "scipy.", "sklearn.", "skimage.", "PIL."),
    *("cv2.", "imageio.", "librosa.", "soundfile.", "pandas.", "matplotlib.pyplot.imread"),
    *("pickle.load", "copy.deepcopy", "transformers."),
)
GIVE_NEW_ARRAYS = writes.DRAWING_METHODS | {
    *("numpy", "copy", "astype", "predict", "predict_on_batch", "get_tensor"),
}


def find_mutable_key(program: Program, key: Use, layers: Layers) -> Use | None:
    """Return a call that may make a cache's key, and whose result can change and stay that key."""
    own = origins_of(program, key, layers)
    origins = list(own)
    for origin in origins:  # It grows while it is read.
        use, node = origin.use, origin.use.node
        if isinstance(node, cst.Call):
            if callers.callees_of(program, use) or callers.record_fields(program, use) is not None:
                continue
            if name := function_name(use):
                if writes.has_tensorflow_state(name) and ".datasets." not in name:
                    return use
                is_value = "." not in name or name.startswith(_GIVE_VALUES)
                is_key = origin in own and not origin.layers
                if is_key and (writes.is_iterator(use) or not is_value):
                    return use
                continue
            if index.called_name(node) in writes.READING_METHODS | GIVE_NEW_ARRAYS:
                continue
            node = node.func
        if isinstance(node, cst.Attribute) and node.attr.value not in writes.PLAIN_ATTRIBUTES:
            owners = origins_of(program, use.at(node.value))  # as for `model.layers`
            origins += [owner for owner in owners if owner not in origins]
    return None


def find_borrowed_memory(program: Program, array: Use) -> Use | None:
    """Return where an array may come from that a library, or a file's writer, can fill again."""
    uses_torch = any("torch" in text for text in program.texts.values())
    pending = [array]
    for value in pending:  # It grows while it is read.
        for origin in origins_of(program, value):
            use, node = origin.use, origin.use.node
            earlier: list[cst.CSTNode] = [
                part for part in index.walk(node) if writes.view_of(use.at(part)) is node
            ]
            if isinstance(node, (cst.ListComp, cst.GeneratorExp)):
                earlier = [node.elt]
            elif index.called_name(node) == "numpy":
                earlier = earlier if uses_torch else []  # TensorFlow's tensors never change.
            elif isinstance(node, cst.Call) and not earlier:
                if _is_borrowed(program, use):
                    return use
                earlier = _makers_of_result(program, use)
            elif isinstance(node, cst.Name) and not isinstance(use.parent, cst.AugAssign):
                return use
            pending += [use.at(part) for part in earlier if use.at(part) not in pending]
    return None


def _is_borrowed(program: Program, call: Use) -> bool:
    if writes.maps_memory(call):
        return True
    name = function_name(call)
    if name is None or "." not in name or callers.callees_of(program, call):
        return False
    # An interpreter hands out its own buffers.
    return ".lite." in name or not name.startswith(_GIVE_OWN_ARRAYS)


def _makers_of_result(program: Program, call: Use) -> list[cst.CSTNode]:
    """Return the objects that decide whose memory a call gives, such as that of a method."""
    assert isinstance(call.node, cst.Call)
    function = call.node.func
    if name := function_name(call):
        passes_items = name in ("next", "iter", "zip", "enumerate", "list", "memoryview")
        return [argument.value for argument in call.node.args if passes_items]
    if callers.callees_of(program, call):
        return []
    if not isinstance(function, cst.Attribute):
        return [function]
    is_new = function.attr.value in writes.READING_METHODS | GIVE_NEW_ARRAYS
    return [] if is_new else [function.value]
