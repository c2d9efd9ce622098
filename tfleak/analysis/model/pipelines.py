"""Lays stages out as pipelines: chains, split wherever datasets merge, branch or nest."""

import operator
from collections import Counter
from dataclasses import dataclass

from tfleak.analysis.model.lines import Places
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.model.topology import Topology


@dataclass(frozen=True)
class Pipeline:
    label: str
    usages: list[Usage]


def find_pipelines(topology: Topology, usages: dict[int, Usage], places: Places) -> list[Pipeline]:
    """Return the pipelines that the stages form, each with a unique label."""
    chains = _find_chains(topology, usages)
    paths = [_call_path(chain[0], topology, places) for chain in chains]
    prefix_counts: Counter[tuple[str, ...]] = Counter()
    for distinct in set(map(tuple, paths)):
        prefix_counts.update(distinct[: depth + 1] for depth in range(len(distinct)))

    label_counts: Counter[str] = Counter()
    pipelines = []
    for path, chain in zip(paths, chains, strict=True):
        label = _shortest_label(path, prefix_counts)
        label_counts[label] += 1
        if label_counts[label] > 1:
            label += f" #{label_counts[label]}"
        pipelines.append(Pipeline(label, chain))
    return pipelines


def _find_chains(topology: Topology, usages: dict[int, Usage]) -> list[list[Usage]]:
    chains: list[list[Usage]] = []
    chain_of: dict[int, list[Usage]] = {}
    for stage_id, usage in usages.items():
        feeders = feeding_stages(topology, stage_id)
        chain = chain_of.get(feeders[0]) if len(feeders) == 1 else None
        if chain and usage.stage.added_by_tensorflow:
            _insert_added_stage(chain, usage, usages[feeders[0]])
        elif chain and usages[feeders[0]] in (chain[-1], _last_user_stage(chain)):
            chain.append(usage)
        else:
            chain = [usage]
            chains.append(chain)
        chain_of[stage_id] = chain
    return chains


def _insert_added_stage(chain: list[Usage], added: Usage, feeder: Usage) -> None:
    """Insert a stage that TensorFlow added after its feeder."""
    position = len(chain) - operator.indexOf(reversed(chain), feeder)
    # Skip any stages that TensorFlow fused into the feeder, which therefore never run.
    while position < len(chain) and not any(chain[position].iterators):
        position += 1
    chain.insert(position, added)


def feeding_stages(topology: Topology, stage: int) -> list[int]:
    """Return the ids of the other stages that feed a stage directly."""
    feeders = (source.stage for node in topology.members[stage] for source in topology.inputs(node))
    return list(dict.fromkeys(feeder for feeder in feeders if feeder != stage))


def _last_user_stage(chain: list[Usage]) -> Usage:
    for usage in reversed(chain):
        if not usage.stage.added_by_tensorflow:
            return usage
    return chain[-1]


def _call_path(first: Usage, topology: Topology, places: Places) -> list[str]:
    """Return the line at which a pipeline starts, and then the callers of that line."""
    call = first.stage.call
    path = [places.line(frame) for frame in call.frames] or [call.name]
    outer = topology.nodes.get(first.node.outer or 0)
    if outer and outer.stage != first.stage.id:
        around = topology.stages[outer.stage].call
        path[0] += f" inside {around.name} at {places.of(around)}"
    return path


def _shortest_label(path: list[str], prefix_counts: Counter[tuple[str, ...]]) -> str:
    """Return the first line, with a caller if one is needed to tell it from other pipelines."""
    if prefix_counts[tuple(path[:1])] > 1:
        for depth, caller in enumerate(path[1:], start=2):
            if prefix_counts[tuple(path[:depth])] == 1:
                return f"{path[0]} from {caller}"
    return path[0]
