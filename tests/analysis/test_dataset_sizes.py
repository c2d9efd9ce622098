import itertools

from hypothesis import given
from hypothesis import strategies as st
from madeup import Job

from tfleak.analysis.model.dataset_sizes import ExactSizes
from tfleak.analysis.model.topology import Topology
from tfleak.recording.events import ENDLESS, Component, Node

MANY = 200_000
stages = st.lists(
    st.tuples(
        st.sampled_from(["Take", "Skip", "Batch", "Repeat", "Shard", "Map"]), st.integers(1, 5)
    ),
    max_size=5,
)


def arithmetic_of(job):
    topology = Topology(job.recording().agents[0])
    return topology.nodes, ExactSizes(topology, {})


def simulate(op, n, items):
    if op == "Repeat":
        return itertools.chain.from_iterable(itertools.tee(items, n))
    window = {"Take": (n,), "Skip": (n, None), "Map": (None,)}.get(op, (0, None, n))
    return itertools.islice(items, *window)


@given(st.integers(0, 40), st.booleans(), stages)
def test_cardinality_matches_a_simulation(length, endless, chosen):
    job = Job()
    node, items = job.source(length), iter(range(length))
    if endless:
        node, items = job.stage("repeat", "Repeat", node, count=-1), itertools.cycle(items)
    for op, n in chosen:
        name = {"Batch": "batch_size", "Shard": "num_shards"}.get(op, "count")
        node, items = job.stage(op, op, node, **{name: n}), simulate(op, n, items)
    nodes, exact_sizes = arithmetic_of(job)
    cardinality = exact_sizes.cardinality(nodes[node])
    limit = 200 if cardinality == ENDLESS else MANY
    counted = sum(1 for _ in itertools.islice(items, limit))
    assert counted == (limit if cardinality == ENDLESS else cardinality)


def test_the_batch_dimension_is_filled_in_through_later_maps():
    job = Job()
    mapped = job.stage("map", "Map", job.stage("batch", "Batch", job.source(), batch_size=32))
    for node in job.events:
        if isinstance(node, Node) and node.id == mapped:
            node.element = [Component("float32", 4, [None, 10]), Component("int64", 8, [None])]
    nodes, exact_sizes = arithmetic_of(job)
    assert exact_sizes.element_bytes(nodes[mapped]) == 32 * (40 + 8)


def test_a_size_that_arithmetic_cannot_know_is_null_and_noted():
    job = Job(ledger=False)
    job.consumer(job.stage("shuffle", "Shuffle", job.source(), kib=None, buffer_size=1000))
    job.step()
    report = job.report()
    assert (report.stages[1].peak_bytes, report.stages[1].ceiling_bytes) == (None, None)
    assert "the elements in `shuffle` at train.py:10 is unknown" in str(report.notes[-1])
