"""What keeps Python's memory alive is found on real heaps. These jobs need no TensorFlow."""

from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MIB, line_of, script, slow, watch, watch_job

from tfleak.agent.heap import edges
from tfleak.agent.heap.classes import Classes
from tfleak.recording.events import NativeStacks, Sample
from tfleak.recording.reader import read_recording

JOB = "keepers.py"


def report_of(folder, fault, *options, **more):
    return watch_job(folder, JOB, *options, arguments=[fault], **more).report


@pytest.mark.parametrize(
    ("fault", "kind", "kept_by", "words"),
    [
        ("attribute", "python-retention", 'trainer.history["loss"]', "gains 1 each step"),
        ("closure", "python-retention", "records", "closes over"),
        slow("default_argument", "python-retention", "past", "`past=None`"),
        ("unbounded_cache", "python-retention", "cached", "lru_cache(maxsize="),
        ("exceptions", "stored-exceptions", "failures", "`shard` in `check()`"),
        ("grouped_exceptions", "stored-exceptions", "failures", "with_traceback(None)"),
        ("views", "pinned-views", "clips", ".copy()"),
        ("chain", "python-retention", 'state["last"]', "a chain of `Link` objects"),
        slow("generator", "python-retention", "served", "the generator `batches`"),
        ("running_generator", "python-retention", "served", "the generator `batches`"),
        slow("length_is_only_looked_at", "python-retention", "memory", "memory.append(block())"),
        slow("some_are_none", "python-retention", "results", "gains 2 each step"),
        slow("deque_of_growing_lists", "python-retention", "episodes", "a deque of 4 lists"),
    ],
)
def test_a_leak_comes_with_the_path_that_keeps_it(tmp_path, fault, kind, kept_by, words):
    [finding] = report_of(tmp_path, fault)["findings"]
    assert (finding["verdict"], finding["kind"], finding["kept_by"]) == ("leak", kind, kept_by)
    assert finding["line"] == line_of(JOB, "block")
    assert finding["growth"]["bytes"] == pytest.approx(MIB, rel=0.1)
    assert words in " ".join([*finding["evidence"], finding["fix"]])


@pytest.mark.parametrize(
    ("fault", "kind", "marker", "kept_by"),
    [
        ("small_objects", "python-retention", "small", "rows"),
        slow("growing_array", "python-retention", "joined", "scores"),
        ("native", "native-leak", "malloc", None),
        ("pinned_once", "pinned-views", "whole", "clips"),
        ("deleted_in_vain", "outlives-del", "table", 'inputs["x"]'),
        slow("fills_once", "filled-container", "block", "decoded"),
        ("cycles", "garbage-cycles", "block", None),
    ],
)
def test_other_ways_to_hold_memory(tmp_path, fault, kind, marker, kept_by):
    [finding] = report_of(tmp_path, fault)["findings"]
    assert (finding["kind"], finding["line"]) == (kind, line_of(JOB, marker))
    assert finding["kept_by"] == kept_by


def test_a_keeper_among_a_librarys_globals_is_found(tmp_path):
    [finding] = report_of(tmp_path, "in_a_library")["findings"]
    assert finding["kept_by"].startswith("logging.")
    assert finding["kept_by"].endswith(".buffer")


def test_a_line_still_gets_native_stacks_if_a_second_survey_comes_before_it_is_a_suspect(tmp_path):
    """The line is surveyed at 6 MiB, and again as it becomes a suspect at 8. It ends at 12."""
    watched = watch_job(tmp_path, JOB, arguments=["native_that_soon_ends"])
    assert read_recording(str(watched.folder / "recording")).all(NativeStacks)


@pytest.mark.parametrize(
    ("fault", "keepers"),
    [
        ("two_faults", ["large", "small"]),
        ("two_phases", ["first", "second"]),
        ("own_and_then_in_a_librarys_object", ["own", "inbox"]),
    ],
)
def test_two_faults_are_two_findings_with_the_larger_first(tmp_path, fault, keepers):
    assert [f["kept_by"] for f in report_of(tmp_path, fault)["findings"]] == keepers


BOUNDED = [
    "bounded_deque",
    "ring_in_numpy",
    "bounded_cache",
    "bounded_queue",
    "trimmed_by_hand",
    "trimmed_by_a_sibling",
    "trimmed_by_a_counter",
    "ring_of_slots",
]


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        *[(fault, []) for fault in BOUNDED],
        *[(fault, ["--no-ledger"]) for fault in BOUNDED[:2]],
        *[slow(fault, ["--no-ledger"]) for fault in BOUNDED[2:]],
    ],
)
def test_a_container_with_a_limit_is_retained_with_its_ceiling(tmp_path, fault, options):
    [finding] = report_of(tmp_path, fault, *options)["findings"]
    assert (finding["verdict"], finding["still_filling"]) == ("retained", True)
    assert finding["ceiling_bytes"] == pytest.approx(500 * MIB, rel=0.1)


@pytest.mark.parametrize(
    ("fault", "remark"),
    [
        ("small_deque", "it stops growing at 40 MiB"),
        ("preallocated", "The rise stops at 400 MiB"),
        ("deleted_and_freed", "The allocator keeps the pages"),
        ("split_in_use", "Watched: "),
    ],
)
def test_what_only_looks_like_a_leak_is_healthy_and_explained(tmp_path, fault, remark):
    report = report_of(tmp_path, fault)
    assert report["verdict"] == "healthy"
    assert any(remark in detail for detail in report["details"])


@pytest.mark.parametrize(
    ("fault", "marker", "kept_by"),
    [("small_objects", "small", "rows"), ("attribute", "block", 'trainer.history["loss"]')],
)
def test_without_the_ledger_tracemalloc_gives_the_line(tmp_path, fault, marker, kept_by):
    [finding] = report_of(tmp_path, fault, "--no-ledger")["findings"]
    assert (finding["line"], finding["kept_by"]) == (line_of(JOB, marker), kept_by)


@pytest.mark.parametrize("fault", ["exceptions", slow("cycles"), slow("in_a_library")])
def test_the_oldest_python_gives_the_same_answer(tmp_path, python_for, fault):
    def answer(report):
        return [(finding["kind"], finding["line"]) for finding in report["findings"]]

    oldest = report_of(tmp_path / "old", fault, python=python_for("1.15"))
    assert answer(oldest) == answer(report_of(tmp_path / "new", fault)) != []


TRAPS = """
import collections, functools, logging, time, tfleak
def trap(*_):
    print("the agent ran the job's code")
hooks = dict.fromkeys(
    "__getattribute__ __getattr__ __repr__ __str__ __len__ __iter__ __getitem__ __bool__ __eq__ "
    "__sizeof__ __dir__ __format__ __contains__ __index__ __instancecheck__".split(), trap
)
Meta = type("Meta", (type,), {**hooks, "__hash__": trap})
properties = dict.fromkeys("__class__ __dict__ items keys maxlen shape".split(), property(trap))
kinds = [
    Meta("Trap", (base,), {**hooks, **properties, "__hash__": object.__hash__})
    for base in (object, list, dict, set, tuple, collections.deque, bytes, Exception)
]
def make():
    return [type.__call__(kind) for kind in kinds], {type.__call__(kinds[0]): 1}, bytearray(1 << 20)
kept, logging.hidden = [], []
for step in range(60):
    tfleak.step()
    kept.append(make())
    logging.hidden.append(make())
    garbage = [make()]
    garbage.append(garbage)
    time.sleep(0.003)
"""


@pytest.mark.parametrize("options", [[], ["--no-ledger"]])
def test_a_survey_runs_none_of_the_jobs_code(tmp_path, options):
    watched = watch(tmp_path, *options, script(tmp_path, TRAPS))
    assert (watched.done.returncode, watched.done.stdout) == (0, "")
    assert not [note for note in watched.report["notes"] if "tfleak failed" in note]
    assert '"expression":"kept"' in "".join(p.read_text() for p in watched.folder.glob("*/agent*l"))


KEEPS_NOTHING = """
import gc, logging, sys, tfleak, time, weakref
class Block(bytearray):
    pass
def work():
    blocks, logging.hidden = [], []
    for _ in range(60):
        STEP
        blocks.append(Block(1 << 20))
        logging.hidden.append(Block(1 << 20))
        time.sleep(0.01)
    return [weakref.ref(block) for block in blocks + vars(logging).pop("hidden")]
tfleak.step()
gc.collect()
gc.disable()
interval = sys.getswitchinterval()
references = work()
time.sleep(1)
print(sum(reference() is not None for reference in references), gc.isenabled())
print(interval == sys.getswitchinterval())
"""


@pytest.mark.parametrize("step", ["tfleak.step()", "pass"], ids=["at steps", "on the timer"])
def test_a_survey_keeps_nothing_alive_and_leaves_python_as_it_was(tmp_path, step):
    watched = watch(tmp_path, script(tmp_path, KEEPS_NOTHING.replace("STEP", step)))
    assert watched.done.stdout == "0 False\nTrue\n"
    assert '"Keeper"' in "".join(path.read_text() for path in watched.folder.glob("*/agent*l"))


def test_flat_memory_is_sampled_less_than_growing_memory(tmp_path):
    def samples(name, size):
        text = (
            "import tfleak\nkept = []\n"
            f"for _ in range(64):\n    tfleak.step()\n    kept.append(b'x' * {size})\n"
        )
        folder = watch(tmp_path / name, script(tmp_path / name, text)).folder
        return sum(s.at_step for s in read_recording(str(folder / "recording")).all(Sample))

    assert samples("flat", 0) < 48 and samples("growing", MIB) == 64


@given(st.sampled_from([list, tuple, deque, set]), st.integers(0, 5000), st.integers(0, 600))
def test_a_sample_is_bounded_and_stands_for_the_whole(kind, count, most):
    whole = kind(range(count))
    members, stands_for = edges.sample_members(whole, Classes().of(whole), most)
    assert len({value for _, _, value in members}) == len(members) <= max(most, 8)
    assert len(members) * stands_for == pytest.approx(count)
    assert not count or members[-1][2] == count - 1
