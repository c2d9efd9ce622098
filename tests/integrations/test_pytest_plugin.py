import re
import sys
from xml.etree import ElementTree

import pytest
from support import JOBS, ROOT, line_of, run, script, watch

PLUGIN = "tfleak.integrations.pytest_plugin"


def run_pytest(file, *options):
    """By its module's name, so that it needs no install."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        PLUGIN,
        "-p",
        "no:cacheprovider",
        "--tb=short",
        *options,
    ]
    env = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return run([*command, file.name], cwd=file.parent, env=env)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """By each test's name. None for one that passed."""
    results = tmp_path_factory.mktemp("pytest") / "results.xml"
    run_pytest(JOBS / "leak_tests.py", f"--junit-xml={results}")
    cases = ElementTree.parse(results).iter("testcase")
    return {case.get("name"): next((child.text for child in case), None) for case in cases}


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("test", "marker", "reason"),
    [
        ("much", "much", "`batches` keeps"),
        ("little", "little", "`log` keeps"),
        ("traces", "traces", "traced again"),
        ("in_a_stage", "stage", "cache can never finish"),
    ],
)
def test_a_failure_gives_the_line_the_reason_and_the_fix(failures, test, marker, reason):
    message = failures[f"test_leaks_{test}"]
    assert re.search(
        rf"^E +leak_tests.py:{line_of('leak_tests.py', marker)} ", message, re.MULTILINE
    )
    assert reason in message and "Fix: " in message and "site-packages" not in message


@pytest.mark.tensorflow
def test_healthy_callables_pass(failures):
    healthy = {name: message for name, message in failures.items() if "leaks" not in name}
    assert len(healthy) == 6 and not any(healthy.values()), healthy


def test_it_loads_nothing_for_tests_that_do_not_use_it(tmp_path):
    text = (
        "import sys\ndef test():\n    print(sorted(n for n in sys.modules if n[:6] == 'tfleak'))\n"
    )
    done = run_pytest(script(tmp_path, text, "test_other.py"), "-s")
    assert str(["tfleak", "tfleak.integrations", PLUGIN]) in done.stdout


def test_without_the_ledger_it_still_tells_a_leak_from_a_bounded_container(tmp_path):
    text = """\
import collections, time
import pytest
@pytest.mark.parametrize("most", [None, 5000])
def test(assert_no_leak, most):
    log = collections.deque(maxlen=most)
    def work():
        time.sleep(0.01)
        log.append(b"x" * 64_000 + bytes(len(log)))
    assert_no_leak(work, max_seconds=6)
"""
    script(tmp_path, text, "test_log.py")
    job = ["-m", "pytest", "-p", PLUGIN, "-W", "error", "test_log.py"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = watch(tmp_path, "--no-ledger", *job, cwd=tmp_path, env=env).done.stdout
    assert "1 failed, 1 passed" in output and "FAILED test_log.py::test[None]" in output, output
    assert "test_log.py:8 " in output and "--no-ledger was given" in output


def test_none_of_tfleaks_own_code_is_taken_for_the_users(tmp_path):
    """One of its caches would otherwise be blamed for a test's growth."""
    text = """\
import sys, tfleak
from tfleak.agent.python import frames
from tfleak.integrations import leak_check
with tfleak.watch() as watching:
    kept = [bytearray(1 << 20) for _ in range(20)]
str(watching.report), watching.report._repr_html_()
own = [module for name, module in sys.modules.items() if name.startswith("tfleak")]
print(len(own) > 100, [module.__name__ for module in own if frames.is_users(module.__file__)])
"""
    done = run([sys.executable, script(tmp_path, text)], env={"PYTHONPATH": str(ROOT)})
    assert done.stdout == "True []\n", done.stderr
