"""Lays stages out as pipelines: straight runs, split wherever datasets merge, branch or nest."""

import operator
from collections import Counter
from dataclasses import dataclass

from tfleak.analysis.model.places import Places
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.model.topology import Topology


@dataclass(frozen=True)
class Pipeline:
    label: str
    usages: list[Usage]


def find_pipelines(topology: Topology, usages: dict[int, Usage], places: Places) -> list[Pipeline]:
    runs: list[list[Usage]] = []
    run_of: dict[int, list[Usage]] = {}
    for id, usage in usages.items():
        feeders = feeding_stages(topology, id)
        run = run_of.get(feeders[0]) if len(feeders) == 1 else None
        if run and usage.stage.added_by_tensorflow:
            # After any stages that TensorFlow merged into the feeder, which then never run.
            position = len(run) - operator.indexOf(reversed(run), usages[feeders[0]])
            while position < len(run) and not any(run[position].iterators):
                position += 1
            run.insert(position, usage)
        elif run and usages[feeders[0]] in (run[-1], _last_of_user(run)):
            run.append(usage)
        else:
            run = [usage]
            runs.append(run)
        run_of[id] = run
    paths = [_path(run[0], topology, places) for run in runs]
    starts = Counter(p[: depth + 1] for p in {*map(tuple, paths)} for depth in range(len(p)))
    repeats: Counter[str] = Counter()
    pipelines = []
    for path, run in zip(paths, runs, strict=True):
        label = _shortest_label(path, starts)
        repeats[label] += 1
        number = f" #{repeats[label]}" if repeats[label] > 1 else ""
        pipelines.append(Pipeline(label + number, run))
    return pipelines


def feeding_stages(topology: Topology, stage: int) -> list[int]:
    feeders = (source.stage for node in topology.members[stage] for source in topology.inputs(node))
    return list(dict.fromkeys(feeder for feeder in feeders if feeder != stage))


def _last_of_user(run: list[Usage]) -> Usage:
    return next((usage for usage in reversed(run) if not usage.stage.added_by_tensorflow), run[-1])


def _path(first: Usage, topology: Topology, places: Places) -> list[str]:
    """Where the pipeline starts, then the callers of that line."""
    call = first.stage.call
    path = [places.line(frame) for frame in call.frames] or [call.name]
    outer = topology.nodes.get(first.node.outer or 0)
    if outer and outer.stage != first.stage.id:
        around = topology.stages[outer.stage].call
        path[0] += f" inside {around.name} at {places.of(around)}"
    return path


def _shortest_label(path: list[str], starts: Counter[tuple[str, ...]]) -> str:
    """The first line, and the first caller that tells it from other pipelines of that line."""
    has_twins = starts[tuple(path[:1])] > 1
    for depth, caller in enumerate(path[1:], start=2):
        if has_twins and starts[tuple(path[:depth])] == 1:
            return f"{path[0]} from {caller}"
    return path[0]
