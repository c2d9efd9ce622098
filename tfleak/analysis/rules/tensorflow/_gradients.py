"""TensorFlow's global registry of gradient functions, each of which keeps its graph for good."""

from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.rules.rule import Case


def find_registration(case: Case) -> Repeat | None:
    """Return a repeated gradient registration whose graphs accumulate as the account rises."""
    for repeat in case.repeated("gradient"):
        if case.keeps_pace(repeat.alive):
            return repeat
    return None


def evidence(case: Case) -> list[str]:
    """Return a sentence about the graphs that the registry keeps, if it keeps any."""
    registration = find_registration(case)
    if not registration:
        return []
    return [
        f"Each time that {case.process.places.line(registration.written_call.frames[0])} is traced,"
        f" TensorFlow puts the gradient of `{registration.activity.name}` in a global registry,"
        f" which keeps the whole graph. {round(max(registration.alive)):,} such graphs still exist."
    ]
