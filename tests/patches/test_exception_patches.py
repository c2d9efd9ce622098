import pytest
from python_objects import HEADER, assert_not_safe, assert_safe, propose_for

HANDLER = """
kept = []
for step in range(9):
    try:
        work(step)
    except ValueError as error:
        {before}
        kept.append((step, error))  # store
        {after}
{end}
"""


def handler(before="pass", after="pass", end=""):
    return HANDLER.format(before=before, after=after, end=end)


@pytest.mark.parametrize(
    "parts",
    [
        {"before": "logging.exception('failed'); traceback.print_exc()"},
        {"after": "logging.warning('%s', error); continue"},
        {"end": "print(len(kept), kept[:3], f'{kept[-1][1]!r}')"},
        {"end": "for step, e in kept: print(step + 1, type(e).__name__, e.args, '%s' % e)"},
        {"end": "print(sorted({str(e) for _, e in kept}), sum(s for s, _ in kept))"},
        {"end": "print([isinstance(e, KeyError) for _, e in sorted(kept, key=lambda p: p[0])])"},
    ],
    ids=str,
)
def test_an_exception_of_which_only_the_text_is_used(parts):
    assert_safe("exception", handler(**parts), ["kept.append((step, error.with_traceback(None)))"])


@pytest.mark.parametrize(
    "parts",
    [
        {"after": "raise"},
        {"after": "logging.exception('failed')"},
        {"after": "print(error.__traceback__.tb_lineno)"},
        {"after": "report()", "end": "def report():\n    print(traceback.format_exc())"},
        {"before": "last = error", "end": "raise last"},
        {"end": "raise kept[0][1]"},
        {"end": "raise RuntimeError() from kept[0][1]"},
        {"end": "for _, e in kept: traceback.print_exception(e)"},
        {"end": "for _, e in kept: print(e.__traceback__.tb_frame.f_locals)"},
        {"end": "logging.error('failed', exc_info=kept[0][1])"},
        {"end": "print(kept[0][1].__cause__)"},
        {"end": "class Bad(ValueError):\n    def __str__(self): return str(self.__cause__)"},
        {"end": "library.report(kept)"},
    ],
    ids=str,
)
def test_an_exception_whose_frames_may_be_used_is_not_safe(parts):
    assert_not_safe("exception", handler(**parts), "traceback")


def test_a_reader_in_another_file_is_found():
    other = "from main import kept\ndef fail():\n    raise kept[0][1]\n"
    assert_not_safe("exception", handler(), "summary.py:3", summary=other)


def test_an_exception_is_followed_into_a_method_and_a_dataclass():
    source = """
    @dataclass
    class Failure:
        name: str
        error: Exception
    class Report:
        def __init__(self):
            self.kept = {}
        def note(self, name, problem):
            self.kept[name] = Failure(name, problem)  # store
        def show(self):
            for name, failure in self.kept.items():
                print(name, failure.error)
    def main(report):
        try:
            work()
        except OSError as exc:
            report.note("a", exc)
    main(Report())
    """
    assert_safe("exception", source, ['report.note("a", exc.with_traceback(None))'])


EXC_INFO = """
kept = []
try:
    work()
except ValueError as error:
    kept.append(sys.exc_info())  # store
for kind, value, frames in kept:
    print(kind.__name__, value{more})
"""


def test_the_triple_of_exc_info_keeps_its_form():
    expected = "kept.append((type(error), error.with_traceback(None), None))"
    assert_safe("exception", EXC_INFO.format(more=""), [expected])
    assert_not_safe("exception", EXC_INFO.format(more=", frames.tb_lineno"), "traceback")


def test_a_chained_exception_frees_its_frames_and_keeps_its_text():
    source = """
import weakref
kept, blocks = [], []
def parse():
    block = np.ones(9)
    blocks.append(weakref.ref(block))
    try:
        raise KeyError("header")
    except KeyError as missing:
        raise ValueError("bad block") from missing
try:
    parse()
except ValueError as error:
    kept.append(error)  # store
"""
    header = HEADER.replace("import tensorflow as tf\n", "")
    proposals, _ = propose_for("exception", header + source)
    variables = {}
    exec(proposals[0].texts["/job/main.py"], variables)
    assert repr(variables["kept"]) == "[ValueError('bad block')]"
    assert variables["blocks"][0]() is None


def test_an_exception_that_has_no_traceback_already_only_loses_its_causes():
    source = handler().replace("(step, error)", "error.with_traceback(None)")
    assert_safe("exception", source, ["error.__cause__ = error.__context__ = None"])
