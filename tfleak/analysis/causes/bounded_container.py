"""A deque with a maxlen, or an lru_cache with a maxsize: growth that will end."""

from collections.abc import Iterator

from tfleak.analysis.process import Process
from tfleak.analysis.report import Finding
from tfleak.analysis.words import round_down, size

_LIMITS = {"deque": "maxlen", "lru_cache": "maxsize"}


def find(process: Process) -> Iterator[Finding]:
    samples = process.timeline.samples
    for changes in process.timeline.containers.values():
        found_at, first = changes[0]
        fullest_at, container = max(changes, key=lambda change: change[1].items)
        # The agent's size of an item is rough. A line that holds about as much gives a better one.
        rough = container.items * container.item_bytes
        similar = (line for line in process.lines if 0.45 <= line.bytes[fullest_at] / rough <= 1.25)
        line = min(similar, key=lambda line: abs(line.bytes[fullest_at] - rough), default=None)
        each = line.bytes[fullest_at] / container.items if line else container.item_bytes
        if line:
            process.bounded.append(line.bytes)
            process.bounded_lines.append(line)
        else:
            # Before the agent found it, take it to have filled evenly with the steps.
            steps_then = max(samples[found_at].steps, 1)
            earlier = [first.items * sample.steps / steps_then for sample in samples[:found_at]]
            items = earlier + process.timeline.spread(changes, lambda c: c.items)[found_at:]
            process.bounded.append([count * each for count in items])

        held, ceiling = round(container.items * each), round(container.capacity * each)
        filling = first.items < container.items < container.capacity
        if (ceiling if filling else held) < process.min_retained:
            continue
        limit = _LIMITS[container.kind]
        towards = f" and is still filling, towards {size(ceiling)}" if filling else ""
        smaller = round_down(process.min_retained / 2 / each)
        yield process.finding(
            line.call if line else None,
            verdict="retained",
            kind="bounded-container",
            summary=f"a bounded {container.kind} holds {size(held)}{towards}",
            held_bytes=held,
            ceiling_bytes=ceiling,
            still_filling=filling,
            method="measured" if line else "estimated",
            evidence=[
                f"A `{container.kind}` with `{limit}={container.capacity}` has "
                f"{container.items:,} items of {size(each)} each. It stops growing when it is full."
            ],
            fix=f"Lower `{limit}` ({smaller} would take {size(smaller * each)}), or store less in "
            "each item, such as a smaller dtype.",
        )
