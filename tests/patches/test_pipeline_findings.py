"""The first patch that each of several findings about pipelines gets."""

import pytest
from archives import load
from madeup import Job
from patching import changed_lines
from support import ROOT

from tfleak.analysis import Analysis
from tfleak.patches.candidate import Problem
from tfleak.patches.program import Program
from tfleak.patches.propose import propose
from tfleak.recording import events as e


@pytest.mark.parametrize(
    ("name", "line", "risk"),
    [
        ("cache_prefetch_cache_after_repeat", "-dataset = dataset.cache()", None),
        ("read_buffers", "buffer_size=1 << 20, num_parallel_reads=6", None),
        ("views_shuffled", "Dataset.from_tensors(episode).unbatch(),  # slices", None),
        ("simulated_gpu_tensor_slices_arrays", '+    with tf.device("CPU"):', None),
        # These recordings do not list the ops of a function, so nothing vouches for it.
        ("records_shuffle_decoded", "+dataset = dataset.shuffle(BUFFER)", "not recorded"),
        ("simulated_gpu_prefetched", 'prefetch_to_device("GPU:0", 2)', "not recorded"),
    ],
)
def test_a_real_finding_gets_its_patch(name, line, risk):
    analysis = Analysis(load(name))
    finding = analysis.report.findings[0]
    program = Program("/project", {f"/project/{finding.file}": (ROOT / finding.file).read_text()})
    patch = propose(Problem(finding, analysis, program))[0]
    assert line in "\n".join(changed_lines(patch, program))
    assert risk in patch.risk if risk else patch.argument


def test_a_prefetch_goes_after_the_stages_that_tensorflow_fused():
    job = Job()
    known = {"stateful_ops": []}
    decoded = job.stage("map", "Map", job.source(), line=2, node=known)
    job.consumer(job.stage("batch", "Batch", decoded, line=3, batch_size=32))
    job.events.append(e.RuntimeNode(-5, "Prefetch", input=decoded))
    for _ in range(50):
        job.step(holding={-5: 400})
    analysis = Analysis(job.recording())
    text = "data = Dataset.range(9)\ndata = data.map(f)\ndata = data.batch(32)\n"
    program = Program("/project", {"/project/train.py": text})
    [patch] = propose(Problem(analysis.report.findings[0], analysis, program))
    assert changed_lines(patch, program)[-1] == "+data = data.batch(32).prefetch(2)"
    assert patch.argument
