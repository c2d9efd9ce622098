"""Objects that are reached or changed by a route that does not show their names."""

from types import SimpleNamespace

import pytest
from python_objects import FIXES, HEADER, assert_not_safe, assert_safe, marked_line, outcome

from tfleak.patches import notebooks, python
from tfleak.patches.candidate import Candidate, Problem
from tfleak.patches.program import Program
from tfleak.report.fixes import Site

HISTORY = (
    "kept = []\nfor step in range(99):\n    kept.append(np.ones(9))  # store\nprint(kept[-1])\n"
)


@pytest.mark.parametrize(
    ("end", "other"),
    [
        ("print(vars(sys.modules[__name__]))", ""),
        ("print(sys.modules[__name__].kept)", ""),
        ("import __main__\nprint(__main__.kept)", ""),
        ("", "import main\nprint(vars(main))"),
        ("", "import main as job\nsave(job.__dict__)"),
        ("", "import main\nprint(getattr(main, name))"),
        ("", "from sys import modules\nprint(modules['__main__'].kept)"),
        ("", "import sys\nprint(sys.modules.get('main').kept)"),
        ("", "import importlib\njob = importlib.import_module('main')\nprint(job.kept)"),
    ],
)
def test_a_list_that_is_reached_through_its_module(end, other):
    assert_not_safe("items", HISTORY + end, "any variable", other=other)


@pytest.mark.parametrize(
    "other",
    [
        "import sys\nprint('torch' in sys.modules, vars(sys.modules['os']))",
        "import sys\nprint(vars(sys.modules[__name__]))",
        "import main\nprint(main.step, getattr(main, 'step', 0))",
    ],
)
def test_a_list_is_trimmed_if_only_other_names_are_looked_up(other):
    assert_safe("items", HISTORY, ["del kept[:-1]"], other=other)


def cached(body, use="print(f(3).sum())"):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    return f"@functools.cache\ndef f(n):\n{lines}{use}\n"


BOUNDED = ["@functools.lru_cache(maxsize=8)"]


@pytest.mark.parametrize(
    ("fill", "expected"),
    [
        ("x[:] = 1", "safe"),
        ("x.fill(2)", "safe"),
        ("for i in range(n):\n    x[i] = i", "safe"),
        ("pass", "unsafe"),
        ("x[:2] = 1", "unsafe"),
        ("x[:] = x + 1", "unsafe"),
        ("for i in range(n - 1):\n    x[i] = i", "unsafe"),
        ("for i in range(n):\n    if i % 2:\n        x[i] = i", "unsafe"),
    ],
)
def test_a_cached_empty_array_must_be_filled(fill, expected):
    safety, _, reason = outcome("cache", cached(f"x = np.empty((n, 4))\n{fill}\nreturn x"))
    assert safety == expected, reason


@pytest.mark.parametrize(
    "key",
    [
        "tf.Variable(1.0)",
        "tf.keras.Sequential().layers[0]",
        "tf.keras.Sequential().get_layer('a')",
        "library.Canvas()",
        "iter(rows)",
    ],
)
def test_a_key_that_a_library_may_change(key):
    use = f"import library\nkey = {key}\nprint(f(key))"
    assert_not_safe("cache", cached("return np.array(n)", use), "can change")
    by_hand = "kept = {}\ndef f(n):\n  if n not in kept:\n    kept[n] = np.array(n)  # store\n"
    assert_not_safe("items", f"{by_hand}  return kept[n]\n{use}", "can change")


@pytest.mark.parametrize(
    "key", ["random.randrange(9)", "random.Random(0).choice(keys)", "int(tf.Variable(1))"]
)
def test_a_key_that_is_a_plain_value(key):
    assert_safe("cache", cached("return np.ones(n)", f"print(f({key}))"), BOUNDED)


def sliced(made="np.ones((9, 9))", after="pass"):
    return f"""
    import cv2, library
    kept = []
    for step in range(9):
        whole = {made}  # made
        kept.append(whole[:2])  # store
        {after}
    """


@pytest.mark.parametrize(
    "made",
    [
        "np.memmap('a')",
        "np.load('a', mmap_mode='r')",
        "np.load('a', 'r')",
        "np.ndarray((9,), buffer=shared)",
        "np.frombuffer(library.Shared().buf)",
        "library.Camera().frame()",
        "tf.lite.Interpreter('a').tensor(0)()",
    ],
)
def test_a_slice_of_memory_that_other_code_fills(made):
    assert_not_safe("slice", sliced(made), "filled again")


@pytest.mark.parametrize(
    "parts",
    [
        {"made": "np.load('a')"},
        {"made": "cv2.imread('a')"},
        {"made": "library.Camera().frame().copy()"},
        {"made": "library.Encoder()(step).numpy()"},
        {"made": "tf.compat.v1.Session().run(output)"},
        {"made": "np.frombuffer(open('a', 'rb').read())"},
        {"after": "print(other.dot(whole), np.median(whole, 0), np.float64(whole).sum())"},
        {"after": "print(kept[0].ravel(order='F'), np.nan_to_num(whole))"},
    ],
    ids=str,
)
def test_a_slice_of_an_array_that_only_the_job_has(parts):
    assert_safe("slice", sliced(**parts), ["kept.append(whole[:2].copy())"])


@pytest.mark.parametrize(
    ("after", "because"),
    [
        ("a.dot(b, whole)", "may write"),
        ("a.dot(b, out=whole)", "may write"),
        ("rng.random(None, float, whole)", "may write"),
        ("np.fft.fft(a, out=whole)", "may write"),
        ("np.nan_to_num(whole, False)", "may write"),
        ("np.median(whole, None, None, True)", "may write"),
        ("same = whole.astype(float, 'C', 'unsafe', True, False); same *= 2", "may write"),
        ("same = np.float64(whole); same *= 2", "may write"),
        ("print(kept[0].ravel(order='K'))", "laid out"),
        ("print((kept[0] * 2).flatten('A'))", "laid out"),
    ],
)
def test_a_slice_that_numpy_treats_differently_from_its_copy(after, because):
    assert_not_safe("slice", sliced(after=after), because)


@pytest.mark.parametrize(
    "alias",
    [
        "save = plt.savefig",
        "save = functools.partial(plt.savefig, dpi=9)",
        "p = plt; save = p.savefig",
    ],
)
def test_a_figure_that_is_saved_through_an_alias(alias):
    source = f"""
    import matplotlib.pyplot as plt
    {alias}
    for step in range(9):
        fig = plt.figure()
        plt.imshow(image, cmap=plt.cm.gray)
        save("a.png")
    """
    assert_not_safe("figure", source, "another name")
    assert_safe("figure", source.replace(alias, "pass"), ["plt.close(fig)"])


CAUGHT = """
kept = []
for future in futures:
    try:
        future.result()
    except ValueError as error:
        kept.append(error)  # store
"""


@pytest.mark.parametrize("end", ["futures[0].result()", "report(futures[0].exception())"])
def test_a_caught_exception_that_its_future_still_has(end):
    assert_not_safe("exception", CAUGHT + end, "may raise it")


def test_a_caught_exception_whose_future_only_shows_its_text():
    source = CAUGHT + "print(futures[0].exception())"
    assert_safe("exception", source, ["kept.append(error.with_traceback(None))"])


def is_safe_in_notebook(kind, *cells, helper=""):
    cells = (HEADER + cells[0], *cells[1:])
    texts = {"/job/a.ipynb": notebooks.join_cells(cells), "/job/helper.py": helper}
    site = Site("a.ipynb, cell 1", marked_line(cells[0], "store") or 1)
    line = marked_line(cells[0], "made") or site.line
    finding = SimpleNamespace(file=site.file, line=line, fixes=(FIXES[kind](site),))
    first = next(python.propose(Problem(finding, None, Program("/job", texts))))
    return isinstance(first, Candidate) and not first.risk


ROWS = "kept = []\nwhole = np.ones(9)  # made\nkept.append(whole[:2])  # store"


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("%matplotlib inline\n!ls\nkept[0]", True),
        ("%%time\nprint(kept)", True),
        ("%%time\nwhole *= 2", False),
        ("%time whole *= 2", False),
        ("%%timeit\nwhole.fill(0)", False),
        ("!echo {whole.fill(0)}", False),
        ("%run -i change.py", False),
        ("get_ipython().run_line_magic('time', 'whole.fill(0)')", False),
    ],
)
def test_a_slice_and_the_magics_of_a_later_cell(cell, expected):
    assert is_safe_in_notebook("slice", ROWS, cell) == expected


def test_a_later_cell_may_read_the_list_of_an_object():
    cell = (
        "class Log:\n  def __init__(self):\n    self.kept = []\n"
        "  def add(self):\n    self.kept.append(np.ones(9))  # store\nlog = Log()\nlog.add()"
    )
    assert not is_safe_in_notebook("items", cell)
    assert outcome("items", cell)[0] == "safe"


def test_a_notebook_shows_the_figures_that_a_module_leaves_open():
    helper = "import matplotlib.pyplot as plt\ndef draw():\n    plt.figure()\n    plt.plot([1])\n"
    assert not is_safe_in_notebook("figure", "import helper\nhelper.draw()", helper=helper)
    assert outcome("figure", "import helper\nhelper.draw()", helper=helper)[0] == "safe"
