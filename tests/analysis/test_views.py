"""The model of shuffled views, and advice that fits the stage that it is given for."""

import random

import pytest
from madeup import Job

from tfleak.analysis.model.views import ViewUsage
from tfleak.recording.events.holders import Views


def simulate_shuffle(lengths, buffer_size, draws):
    """Return the frames in the episodes that a shuffle keeps after some draws, and its views."""
    chance = random.Random(0)
    episodes, stream = [], []
    while len(stream) < buffer_size + draws:
        episodes.append(lengths[len(episodes) % len(lengths)])
        stream += [len(episodes) - 1] * episodes[-1]
    buffer = stream[:buffer_size]
    for episode in stream[buffer_size:]:
        buffer[chance.randrange(buffer_size)] = episode
    frames = len(stream)
    totals = Views(0, 1, 1, 1, frames, frames, len(episodes), frames, sum(n * n for n in episodes))
    usage = ViewUsage(totals, totals, 0, [], 1, [], [])
    return sum(episodes[episode] for episode in set(buffer)), usage


@pytest.mark.parametrize("turnovers", [0, 0.5, 2, 12])
@pytest.mark.parametrize("lengths", [[1], [3], [100], [40, 90, 140]], ids=str)
def test_the_model_agrees_with_a_simulated_shuffle(lengths, turnovers):
    draws = int(20_000 * turnovers)
    kept, usage = simulate_shuffle(lengths, 20_000, draws)
    assert usage.bytes_in_shuffle(20_000, draws) == pytest.approx(kept, rel=0.1)


def test_the_model_is_too_high_for_a_mixture_of_very_short_and_very_long_episodes():
    kept, usage = simulate_shuffle([10] * 30 + [300], 20_000, 240_000)
    assert kept < usage.bytes_in_shuffle(20_000) < 1.25 * kept


def fix_for(name, op, **arguments):
    job = Job()
    node = job.stage(name, op, job.source(), **arguments)
    job.consumer(node)
    for _ in range(50):
        job.step(holding={node: 400})
    [finding] = job.report().findings
    return finding.fix


@pytest.mark.parametrize(
    ("name", "op", "arguments", "advised"),
    [
        ("flat_map", "FlatMap", {}, []),
        ("interleave", "Interleave", {"cycle_length": 1}, []),
        ("interleave", "Interleave", {"cycle_length": 4}, ["cycle_length"]),
        ("interleave", "ParallelInterleave", {"cycle_length": 1}, ["num_parallel_calls"]),
        ("map", "Map", {}, []),
        ("map", "ParallelMap", {"num_parallel_calls": 8}, ["num_parallel_calls"]),
        ("TFRecordDataset", "TFRecord", {"buffer_size": 1 << 18}, []),
        ("TFRecordDataset", "TFRecord", {"buffer_size": 1 << 28}, ["buffer_size"]),
    ],
)
def test_a_fix_names_only_the_arguments_that_can_help(name, op, arguments, advised):
    fix = fix_for(name, op, **arguments)
    names = ("cycle_length", "num_parallel_calls", "buffer_size", "batch")
    assert [argument for argument in names if f"`{argument}`" in fix] == advised
