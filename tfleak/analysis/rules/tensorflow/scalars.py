"""A rule about the cache of tensors that eager execution makes from Python numbers.

https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/pywrap_tensor_conversion.h
"""

from tfleak.analysis.rules.rule import (
    SAME_KIND,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    rule,
)
from tfleak.analysis.rules.tensorflow._links import grows_in, has_no_python_keeper
from tfleak.report import Kind
from tfleak.report.fixes import Advice

_FIRST_WITH_A_LIMIT = (2, 22)  # its header has `kMaxCacheSize`
_CONVERSION = r"ConvertToEagerTensor"
# A queue or a variable keeps only a tensor's buffer. Its handle belongs to the Python object, or
# else to this cache.
_HANDLES = r"TensorHandle::CreateLocalHandle|TFE_TensorHandleCache"


@rule(
    Kind.SCALAR_CACHE,
    cause="Eager execution caches a tensor for each distinct Python number.",
    fix="Pass NumPy arrays or whole lists.",
)
def scalar_cache(case: Case) -> Explanation | None:
    if case.process.api.is_at_least(_FIRST_WITH_A_LIMIT):
        return None
    if not (grows_in(case, _CONVERSION) and grows_in(case, _HANDLES)):
        return None
    if not (has_no_python_keeper(case) and case.outlasts_the_job):
        return None
    return Explanation(Strength.COUNTED, _describe_scalar_cache, group_keys=[SAME_KIND])


def _describe_scalar_cache(footprint: Footprint) -> Description:
    fix = Advice(
        "Convert many numbers at once, as one list or NumPy array. Pass a single number that keeps"
        " changing as `np.array(x, dtype)`, with the tensor's dtype. Neither is cached."
    )
    return Description(
        summary="TensorFlow caches a tensor for each distinct Python number that it converts",
        evidence=[
            "Most of the memory is tensor handles that `ConvertToEagerTensor` made, and no Python"
            " object was found to keep them. Eager execution keeps those of Python scalars, such as"
            " the `x` of `tf.constant(x)` or `tensor * x`, in a cache."
        ],
        fixes=[fix],
        call=footprint.main_case.account.call,
    )
