"""The patches for retracing and for growing graphs: their text, and what they compute."""

import ast
import io
import subprocess
import sys
import tokenize

import pytest
from archives import load
from hypothesis import given, settings
from hypothesis import strategies as st
from patching import changed_lines
from support import ROOT
from tracing_cases import GRAPH_KINDS, PATH, SAFE

from tfleak.analysis import Analysis
from tfleak.patches.candidate import Problem
from tfleak.patches.program import Program
from tfleak.patches.propose import propose

COMPARE = ROOT / "tests" / "jobs" / "compare_programs.py"

# Some of the lines that each patch adds.
ADDED = {
    "keyword_of_a_method": ["loss = trainer.step(x, rate=tf.constant(0.1 * step, tf.float32))"],
    "float64_tensors": ["tf.constant(0.1 * step, tf.float64)"],
    "integer_times_floats": ["scale(x, tf.constant(step, tf.float32))"],
    "integer_that_is_cast": ["scale(x, tf.constant(step))"],
    "product_too_large_for_int32": ["tf.constant(step, tf.int64)"],
    "number_and_shape": ["(reduce_retracing=True)", "tf.constant(1 / count, tf.float32)"],
    "arithmetic_in_python": ["tf.cast(1 - rate, tf.float32) * x", "0.1**step, tf.float64)"],
    "schedule_in_a_helper": ["tf.minimum(step / config.warmup, 1.0) * tf.cos(step / 10)"],
    "divisor": ["w * x * (1 / rate)"],
    "any_length": ["@tf.function(reduce_retracing=True)", "[tf.shape(tokens)[0], 1]"],
    "def_that_reads_the_loops_variable": ["+def step(batch, rate):", "tf.constant(rate, tf.f"],
    "def_in_a_function_that_a_loop_calls": ["+def predict(rows, model):", "predict(batch, model)"],
    "wrapping_call_in_a_function": ["+traced_forward = tf.function(forward)"],
    "factory": ["+train_step = make_step(w)"],
    "load_in_a_function": ["+import functools", "+@functools.lru_cache(maxsize=1)"],
    "pipeline": [
        "+features_placeholder = tf.placeholder(tf.float32, [None, None])",
        "del features",
    ],
    "one_shot_of_a_dict": ["+iterator = dataset.batch(5).make_initializable_iterator()"],
    "helper_with_a_one_shot_iterator": ["+iterator, (inputs, outputs) = input_fn("],
    "assignment": ["sess.run(assign_op, feed_dict={value_placeholder: value})"],
    "assignment_to_each_variable": ["variable.load(0.5 * value, sess)"],
    "ops_inside_run": ["+argmax_op = tf.argmax(scores)", "+initializer_op = "],
    "arrays_in_the_graph": ["tf.placeholder(labels.dtype, labels.shape)"],
    "saver": ["+saver = tf.train.Saver(max_to_keep=None)"],
}


@pytest.mark.parametrize("name", SAFE)
def test_an_ordinary_program_gets_a_safe_patch(name):
    patch = SAFE[name].patch()
    assert patch.risk is None
    lines = changed_lines(patch, Program("/job", {PATH: SAFE[name].text}))
    added = "\n".join(line for line in lines if line.startswith("+"))
    for expected in ADDED.get(name, ["+"]):
        assert expected in added


@pytest.mark.tensorflow
@pytest.mark.parametrize("mode", ["graph", pytest.param("eager", marks=pytest.mark.slow)])
def test_each_safe_patch_prints_what_the_original_prints(mode, tmp_path):
    names = [name for name, case in SAFE.items() if (case.kind in GRAPH_KINDS) == (mode == "graph")]
    for name in names:
        (tmp_path / f"{name}.before.py").write_text(SAFE[name].text)
        (tmp_path / f"{name}.after.py").write_text(SAFE[name].patch().texts[PATH])
    done = subprocess.run([sys.executable, COMPARE, tmp_path, mode], capture_output=True, text=True)
    assert sorted(done.stdout.splitlines()) == sorted(f"same {name}" for name in names), done.stderr


def reformatted(text, indent, line_end, rng):
    """Return the same program with other indentation, line ends, comments and line breaks."""
    lines = []
    for number, line in enumerate(text.splitlines()):
        code = line.lstrip(" ")
        margin = indent * ((len(line) - len(code)) // 4)
        is_plain = code.endswith(")") and "#" not in code and not code.startswith("@")
        if is_plain and not code.endswith("()") and rng.random() < 0.3:
            code = f"{code[:-1]}  # end {number}{line_end}{margin})"
        elif is_plain and rng.random() < 0.3:
            code += f"  # after {number}"
        if code and rng.random() < 0.2:
            lines.append(f"{margin}# before {number}")
        lines.append(margin + code)
    return line_end.join(lines) + line_end


def code_lines(text):
    """Return the first line of each statement."""
    return [line for line in text.splitlines() if line.strip()[:1] not in ("", "#", ")")]


def comments_of(text):
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    return sorted(token.string.strip() for token in tokens if token.type == tokenize.COMMENT)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(sorted(SAFE)),
    st.sampled_from(["\t", "  ", "    "]),
    st.sampled_from(["\n", "\r\n"]),
    st.randoms(use_true_random=True),
)
def test_formatting_changes_nothing_and_is_kept(name, indent, line_end, rng):
    case = SAFE[name]
    text = reformatted(case.text, indent, line_end, rng)
    plain, patch = case.patch(), case.patch(text)
    patched = patch.texts[PATH]
    assert patch.risk is None
    assert ast.dump(ast.parse(patched)) == ast.dump(ast.parse(plain.texts[PATH]))
    assert comments_of(patched) == comments_of(text)
    assert patched.count("\n") == patched.count(line_end)
    for line, plain_line in zip(code_lines(text), code_lines(case.text), strict=True):
        is_untouched = plain_line in plain.texts[PATH].splitlines()
        assert line in patched.splitlines() or not is_untouched


@pytest.mark.parametrize(
    "name, file, expected, risk",
    [
        (
            "forecast_retraced_lengths",
            "benchmarks/forecasts/retraced_lengths.py",
            "+@tf.function(reduce_retracing=True)",
            None,
        ),
        ("tf1.15_reinit_rebuild", "scenarios/reinit/rebuild.py", "[None, None, None]", "shuffle"),
    ],
)
def test_a_recorded_finding_gets_its_patch(name, file, expected, risk):
    # The corpus keeps no copy of the source, so these files must keep their lines.
    program = Program("/project", {f"/project/{file}": (ROOT / file).read_text()})
    analysis = Analysis(load(name))
    patch = propose(Problem(analysis.report.findings[0], analysis, program))[0]
    assert expected in "\n".join(changed_lines(patch, program))
    assert risk in patch.risk if risk else patch.argument
