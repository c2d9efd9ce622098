"""The pytest plugin. Every run of pytest loads it, so it imports nothing until it is used."""

from collections.abc import Callable, Iterator

import pytest


@pytest.fixture
def assert_no_leak() -> Iterator[Callable[..., None]]:
    """assert_no_leak(work, tolerance="1KiB", max_seconds=10)

    Calls `work()` again and again, and fails if memory keeps growing by more than `tolerance` a
    call. The failure names the stage or line, the reason and the fix.
    """
    from tfleak.agent.tensorflow import dataset_origins
    from tfleak.integrations.leak_check import find_leak

    def assert_no_leak(
        work: Callable[[], object], *, tolerance: int | str = 1024, max_seconds: float = 10
    ) -> None:
        __tracebackhide__ = True
        failure = find_leak(work, tolerance, max_seconds)
        if failure:
            raise AssertionError(failure)

    with dataset_origins.track():
        yield assert_no_leak
