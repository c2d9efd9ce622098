"""Patches that add a statement: `plt.close`, `gc.collect`, `clear_session` and `del`."""

import pytest
from python_objects import HEADER, assert_not_safe, assert_safe, outcome, propose_for

PLOT = """
import matplotlib.pyplot as plt
def decorate():
    plt.title("a")
def plot(step):
{body}
for step in range(9):
    {use}
{end}
"""


def plot(*body, use="plot(step)", end=""):
    return PLOT.format(body="\n".join(f"    {line}" for line in body), use=use, end=end)


@pytest.mark.parametrize(
    ("body", "close", "position"),
    [
        (["fig = plt.figure()", "fig.savefig('a')", "print(step)"], "plt.close(fig)", 2),
        (["fig, ax = plt.subplots()", "ax.plot([1])", "plt.savefig('a')"], "plt.close(fig)", 3),
        (["_, ax = plt.subplots()", "ax.figure.savefig('a')"], "plt.close()", 2),
        (["plt.figure(figsize=(9, 9))", "plt.savefig('a')", "decorate()"], "plt.close()", 3),
        (["fig = plt.figure()", "c = fig.canvas", "c.draw()", "return 1"], "plt.close(fig)", 3),
        (["fig = plt.figure()", "return fig"], "plt.close(fig)", 1),
    ],
)
def test_a_figure_is_closed_after_its_last_use(body, close, position):
    [candidate], _ = propose_for("figure", HEADER + plot(*body))
    assert candidate.argument
    expected = plot(*body[:position], close, *body[position:])
    assert candidate.texts == {"/job/main.py": HEADER + expected}


def test_a_figure_is_closed_after_the_value_that_is_returned_has_been_made():
    source = plot("fig = plt.figure()", "return np.array(fig.canvas.buffer_rgba())")
    expected = ["result = np.array(fig.canvas.buffer_rgba())", "plt.close(fig)", "return result"]
    assert_safe("figure", source, expected)


def test_a_figure_that_is_returned_is_closed_by_the_caller():
    source = plot("fig = plt.figure()", "return fig", use="drawn = plot(step); drawn.canvas.draw()")
    assert_safe("figure", source, ["drawn = plot(step); drawn.canvas.draw(); plt.close(drawn)"])


@pytest.mark.parametrize(
    ("parts", "because"),
    [
        ({"end": "plt.show()"}, "`show`"),
        ({"end": "print(plt.get_fignums())"}, "`get_fignums`"),
        ({"end": "plt.figure(3).savefig('a')"}, "`figure`"),
        ({"end": "plt.savefig('last')"}, "draw on it later"),
        ({"use": "plot(step); decorate()"}, "draw on it later"),
        ({"use": "plt.figure(); plot(step); plt.savefig('a')"}, "draw on it later"),
        ({"use": "plot(step).canvas.draw()"}, "once it is closed"),
    ],
    ids=str,
)
def test_a_figure_that_may_have_to_stay_open_is_not_safe(parts, because):
    assert_not_safe("figure", plot("fig = plt.figure()", "return fig", **parts), because)


GARBAGE = """
def step():
    return Episode(np.ones(9))  # made, store
for index in range(9):
    step()
"""


def test_garbage_is_collected_in_the_loop_of_the_caller():
    assert_safe("collect", GARBAGE, ["import gc", "gc.collect()"])
    assert_not_safe("collect", GARBAGE + "class A:\n    def __del__(self): print(1)", "__del__")


def test_clearing_the_session_is_never_safe():
    added = ["import gc", "tf.keras.backend.clear_session()", "gc.collect()"]
    assert outcome("clear", GARBAGE)[:2] == ("unsafe", added)


DELETION = """
table = np.ones(9)
kept = {"x": table}
print(kept)
del table  # store
"""


def test_another_name_is_deleted_only_if_nothing_uses_it_later():
    assert_safe("del", DELETION, ["del kept"])
    assert_not_safe("del", DELETION + "print(kept)", "may still use")
    assert_not_safe("del", "def show():\n    print(kept)" + DELETION, "may still use")
    assert_not_safe("del", DELETION.replace("kept = ", "if big: kept = "), "no value")
