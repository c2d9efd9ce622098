"""A queue or a lookup table of TensorFlow's, which keeps tensors where no survey can see them."""

from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.report import Kind

_FIXES = {
    "enqueue": (
        "Dequeue as much as you enqueue. If another thread dequeues, give the queue a small"
        " capacity: `enqueue` then waits for room."
    ),
    "insert": "Remove the keys that you have finished with, or keep the values on disk.",
}


@rule(
    Kind.GROWING_RESOURCE,
    "More is put into a `tf.queue` or a mutable lookup table than is taken out.",
    "Dequeue or remove it.",
)
def growing_resource(case: Case) -> Explanation | None:
    filling = case.repeated(*_FIXES)
    own = case.calls_at_line(filling)
    may_be_contents = case.has_tensors or (own and case.is_tensorflows) or case.stands_for_lines
    if not filling or not may_be_contents:
        return None
    first = (own or filling)[0]
    thing = "queue" if first.kind == "enqueue" else "table"
    capacity = first.activity.capacity
    ceiling = None
    if capacity and capacity > 0:  # An unbounded queue has a capacity of -1.
        ceiling = capacity * case.account.peak / first.count

    def describe(fault: Fault) -> Words:
        put = case.process.places.quoted(first.frame)
        summary = f"a TensorFlow {thing} keeps what this line allocates"
        return Words(
            summary=f"a TensorFlow {thing} holds {fault.extent}" if fault.ceiling else summary,
            evidence=[
                f"{put} has run {first.count:,} times. The {thing} keeps each tensor until it is"
                " taken out, so `del` and `gc.collect()` cannot free them."
            ],
            fix=_FIXES[first.kind],
            call=case.account.line.call if case.account.line else first.call,
        )

    return Explanation(
        Strength.COUNTED, describe, cause=[first.place], ends=bool(ceiling), ceiling=ceiling
    )
