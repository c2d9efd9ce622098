"""What the patches know about TensorFlow's functions, by their names."""

import re

import libcst as cst

from tfleak.source.flow import function_name
from tfleak.source.uses import Use

_PACKAGE = re.compile(r"tensorflow\.(compat\.v[12]\.)?|(?:tf_)?(?=keras\.)")

# The functions in these modules only add ops to a graph, unless a name has one of the words below.
_MODULES_OF_OPS = (
    *("", "math", "nn", "linalg", "signal", "image", "strings", "sparse", "ragged", "bitwise"),
    *("io", "nest", "debugging", "dtypes", "keras.ops", "keras.losses", "keras.activations"),
    *("keras.backend", "keras.metrics"),
)
_WORDS_OF_STATE = re.compile(
    "random|dropout|sampled|sampler|nce_loss|multinomial|truncated_normal|variable|placeholder"
    "|session|graph$|scope|seed|collection|_eager|enable_|disable_|py_func|numpy_function|rnn"
    "|^function$|^device$|control_dependencies|_initializer"
    "|^(batch_)?[gs]et_|^reset_|_phase|^eval$",
    re.IGNORECASE,
)


def tensorflow_name(call: Use) -> str | None:
    """Return "nn.relu" for a call of `tf.nn.relu` or `tf.compat.v1.nn.relu`, under any alias.

    The names of Keras's functions begin with "keras.". Return None for any other call.
    """
    name = function_name(call) if isinstance(call.node, cst.Call) else None
    package = _PACKAGE.match(name) if name else None
    return name[package.end() :] if name and package else None


def builds_plain_ops(name: str) -> bool:
    """Return whether a function only adds ops that are not random and make no variables."""
    module, _, function = name.rpartition(".")
    if function.startswith("stateless_"):
        return True
    if module == "keras.metrics" and not function.islower():
        return False  # A metric's object has variables.
    return module in _MODULES_OF_OPS and not _WORDS_OF_STATE.search(function)
