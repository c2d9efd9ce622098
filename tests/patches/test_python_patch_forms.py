"""Less common ways to write a window or a cache, beside similar ones that are not safe to patch."""

import pytest
from python_objects import assert_not_safe, assert_safe, outcome


def history(use):
    return f"""
    args = parser.parse_args()
    kept = []
    for step in range(99):
        kept.append(np.ones(9))  # store
        {use}
    """


@pytest.mark.parametrize(
    ("use", "window"),
    [
        ("print(kept[len(kept) - 1])", 1),
        ("print(kept[len(kept) - 4 :])", 4),
        ("if kept != []: print(kept[-2])", 2),
        ("n = min(5, len(kept)); print(sum(kept[-n:]) / n)", 5),
        ("print(kept[-min(len(kept), 5) :])", 5),
    ],
)
def test_a_window_that_is_written_with_the_length(use, window):
    assert_safe("items", history(use), [f"del kept[:-{window}]"])


@pytest.mark.parametrize(
    "use",
    [
        "print(other[len(kept) - 1])",
        "print(kept[len(other) - 1])",
        "print(kept[: len(kept) - 1])",
        "print(kept[len(kept) - step])",
        "print(len(kept) - 1)",
        "print(kept != [1])",
        "n = min(5, len(other)); print(kept[-n:])",
        "n = min(5, len(kept)); kept.extend(more); print(kept[-n:])",
        "n = min(step, len(kept)); print(kept[-n:])",
    ],
)
def test_a_length_that_gives_no_window(use):
    assert outcome("items", history(use))[0] != "safe"


def test_an_option_that_may_be_zero_is_tested_before_it_joins_another_window():
    expected = ["if args.window > 0:", "del kept[:-max(args.window, 3)]"]
    assert_safe("items", history("print(kept[-args.window :], kept[-3])"), expected)


NAMESPACE = """
from types import SimpleNamespace
def step(state, n):
    state.kept.append(np.ones(9))  # store
    print(state.kept[-3:], state.name)
run = SimpleNamespace(kept=[], name="a")
step(run, 2)
step(run, 9)
"""


def test_a_list_in_a_namespace():
    assert_safe("items", NAMESPACE, ["del state.kept[:-3]"])
    assert_safe("items", NAMESPACE.replace("-3:", "-n:"), ["del state.kept[:-9]"])
    for end in ("print(run)", "save(vars(run))", "save(run.__dict__)", "print(run.kept)"):
        assert_not_safe("items", NAMESPACE + end, "any item")


def keyed(key, row="step % 9"):
    return f"""
    kept = {{}}
    def tile(x, y):
        key = {key}
        if key not in kept:
            kept[key] = np.ones((x, y))  # store
        return kept[key]
    for step in range(99):
        print(tile({row}, 3))
    """


def test_a_key_that_spells_out_its_integers():
    expected = ["if len(kept) >= 8:", "del kept[next(iter(kept))]"]
    assert_safe("items", keyed("f'tile/{x}_{y}'"), expected)


@pytest.mark.parametrize(
    "source",
    [
        keyed("f'{x}{y}'"),
        keyed("f'{x}0{y}'"),
        keyed("f'{x}'"),
        keyed("f'{x:.0e}_{y}'"),
        keyed("f'{x}_{y}'", row="names[step]"),
        keyed("f'{x}_{y}'", row="names[step]") + "names = [1]; names.append('1')",
    ],
)
def test_a_key_that_two_inputs_may_share(source):
    assert outcome("items", source)[0] == "unsafe"


MAPPED = "@functools.cache\ndef f(n):\n    return np.ones(n)\n"


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("print(np.stack(list(map(f, range(9)))))", "safe"),
        ("for row in map(f, keys): print(row.sum())", "safe"),
        ("for row in map(f, keys): row *= 2", "unsafe"),
        ("print(list(map(f, [tf.Variable(1)])))", "unsafe"),
        ("print(list(map(f, keys))); library.run(f)", "unsafe"),
    ],
)
def test_a_cached_function_that_is_mapped(use, expected):
    safety, _, reason = outcome("cache", MAPPED + use)
    assert safety == expected, reason
