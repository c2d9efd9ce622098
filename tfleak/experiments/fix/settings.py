"""Proposes environment variables and allocators as remedies, and writes their command line."""

import shlex
from collections.abc import Iterator, Mapping

from tfleak.agent.trials.changes import ALLOCATORS, Change
from tfleak.patches.candidate import Candidate, Problem
from tfleak.recording.events import Launch
from tfleak.report import Kind
from tfleak.report.fixes import Effect, SetVariable
from tfleak.session import changes

_ALLOCATOR_ARGUMENT = "It changes only where memory is taken from and when it is given back."


def propose(problem: Problem) -> Iterator[Candidate]:
    """Yield a candidate for each variable that a finding recommends, and then for allocators."""
    for fix in problem.finding.fixes:
        if isinstance(fix, SetVariable):
            yield _for_variable(fix)
    launch = problem.analysis.recording.launch
    if launch and problem.finding.kind is Kind.GLIBC_ARENAS:
        for name in filter(changes.find_allocator, ALLOCATORS):
            preload = changes.applied_to(launch.environment, [Change(name)])["LD_PRELOAD"]
            yield Candidate(
                summary=f"Use {name} in place of glibc's malloc.",
                texts={},
                variables={"LD_PRELOAD": preload},
                argument=_ALLOCATOR_ARGUMENT,
            )


def _for_variable(fix: SetVariable) -> Candidate:
    summary = f"Unset {fix.name}." if fix.value is None else f"Set {fix.name}={fix.value}."
    variables = {fix.name: fix.value}
    if fix.effect is Effect.NONE and fix.tunes_allocator:
        return Candidate(
            summary=summary, texts={}, variables=variables, argument=_ALLOCATOR_ARGUMENT
        )
    risk = "TensorFlow then uses other kernels, which can round differently."
    return Candidate(summary=summary, texts={}, variables=variables, risk=risk)


def command_line(launch: Launch, variables: Mapping[str, str | None]) -> str:
    """Return the shell command that runs a job with these variables, and those that it had."""
    words = []
    for name, value in variables.items():
        if value is None:
            words += ["-u", name]
    if words:
        words.insert(0, "env")
    for name, value in {**launch.environment, **variables}.items():
        if value is not None:
            words.append(f"{name}={shlex.quote(value)}")
    return " ".join([*words, shlex.join(launch.command)])
