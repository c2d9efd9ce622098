"""Eager ops whose attributes are new each time, so that each gets a kernel of its own."""

from tfleak.analysis.model import remedies
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._caches import KERNELS, grows_in, has_known_cache
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.KERNEL_CACHE,
    "An eager op has a new attribute, such as a seed, on every call.",
    "`tf.random.Generator`, which changes results, or tensors as arguments.",
)
def kernel_cache(case: Case) -> Explanation | None:
    line, policy = case.account.line, case.policy
    if not (line and case.shape.has_risen and line.framework_share >= policy.cause_share):
        return None
    kernels_explain_growth = line.kernels * policy.largest_kernel >= case.shape.gained
    if not (kernels_explain_growth or (grows_in(case, KERNELS) and not has_known_cache(case))):
        return None
    return Explanation(Strength.COUNTED, _describe, cause=[()])


def _describe(fault: Fault) -> Words:
    process = fault.cases[0].process
    lines = [case.account.line for case in fault.cases if case.account.line]
    kernels = sum(line.kernels for line in lines)
    fix = (
        "Pass the op's changing arguments as tensors. Or run the step inside one `tf.function`,"
        " which changes results if it has Python or NumPy code that must run on every call."
    )
    if any(word in lines[0].frames[0].source for word in ("random", "shuffle", "dropout", "seed")):
        fix = (
            f"A random op's seed is such an attribute, and after `{process.api.name('set_seed')}`"
            f" each call gets a new one. Draw from one `{process.api.name('Generator')}`, or use a"
            " `stateless_` op with a new tensor seed for each call. That changes results: other"
            " random numbers are drawn."
        )
    why = (
        "Eager execution keeps a kernel for each combination of op and attributes, and never drops"
        " one."
    )
    if kernels:
        why += f" It has added at least {kernels:,}, of about {size(fault.held / kernels)} each."
    evidence = [why]
    places = list(dict.fromkeys(process.places.of(line.call) for line in lines))
    if len(places) > 1:
        evidence.append(f"The same happens at {', '.join(places[1:4])}.")
    return Words(
        summary="TensorFlow caches a new kernel for this op on every call",
        evidence=evidence + remedies.in_vain(process),
        fix=fix,
        call=lines[0].call,
    )
