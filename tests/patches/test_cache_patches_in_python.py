import pytest
from python_objects import assert_not_safe, assert_safe

CACHED = """
SIZE = 512
GRID = np.linspace(0, 1, SIZE)
RNG = np.random.default_rng(0)
calls = []
def helper(x):
    return np.sin(GRID * x)
@functools.lru_cache(maxsize=None)
def f(key):
    {body}
for step in range(9):
    {use}
"""
BOUNDED = ["@functools.lru_cache(maxsize=8)"]


def cached(body="return np.full(SIZE, key)", use="print(f(step).sum())"):
    return CACHED.format(body=body, use=use)


@pytest.mark.parametrize(
    "parts",
    [
        {"body": "return helper(key).astype(np.float32) * np.pi"},
        {"body": "rng = np.random.default_rng(key); return rng.normal(size=SIZE)"},
        {"body": "return np.random.RandomState(key).rand(SIZE)"},
        {"body": "out = np.zeros(SIZE); out[:key] = 1; out /= 2; return out"},
        {"body": "rows = []; rows.append(GRID[:key]); return np.stack([r * 2 for r in rows])"},
        {"body": "return tf.random.stateless_uniform([SIZE], [key, 0]).numpy()"},
        {"use": "tile = f(step); total = tf.reduce_mean(tile[None] * 2)"},
        {"use": "tile = f(step).copy(); tile += 1"},
    ],
    ids=str,
)
def test_the_cache_of_a_pure_function_is_bounded(parts):
    assert_safe("cache", cached(**parts), BOUNDED)


@pytest.mark.parametrize(
    ("parts", "because"),
    [
        ({"body": "return np.random.rand(SIZE)"}, "`rand`"),
        ({"body": "return RNG.normal(size=SIZE)"}, "main.py:15"),
        ({"body": "return np.random.default_rng().random(SIZE)"}, "`default_rng`"),
        ({"body": "return tf.random.uniform([SIZE])"}, "`uniform`"),
        ({"body": "return tf.image.random_flip_up_down(key)"}, "`random_flip_up_down`"),
        ({"body": "return np.load(key)"}, "`load`"),
        ({"body": "return model(key)"}, "`model`"),
        ({"body": "print(key); return GRID * key"}, "`print`"),
        ({"body": "calls.append(key); return GRID * key"}, "main.py:15"),
        ({"body": "global SIZE; SIZE += 1; return GRID * key"}, "keeps state"),
        ({"body": "return GRID * step"}, "`step`"),
        ({"body": "return helper(key)", "use": "f(step); GRID[0] = step"}, "`GRID`"),
        ({"body": "return GRID * len(calls)", "use": "calls.append(f(step).sum())"}, "`calls`"),
        ({"body": "return np.random.default_rng(RNG).random(SIZE)"}, "`default_rng`"),
        ({"use": "f(step); SIZE = step"}, "`SIZE`"),
        ({"use": "f(step)[0] += 1"}, "change a result"),
        ({"use": "tile = f(step); tile *= 2"}, "change a result"),
        ({"use": "print(f(step) is f(0))"}, "identity"),
        ({"use": "print(id(f(step)))"}, "identity"),
        ({"use": "f(step); print(f.cache_info())"}, "cache_info"),
        ({"use": "library.run(f)"}, "every call"),
    ],
    ids=str,
)
def test_a_cache_that_results_depend_on_is_not_safe(parts, because):
    assert_not_safe("cache", cached(**parts), because)


@pytest.mark.parametrize(
    ("imported", "decorator", "expected"),
    [
        ("cache", "cache", ["from functools import lru_cache", "@lru_cache(maxsize=8)"]),
        ("cache, lru_cache", "cache", ["from functools import lru_cache", "@lru_cache(maxsize=8)"]),
        ("lru_cache as memo", "memo(None, typed=True)", ["@memo(8, typed=True)"]),
    ],
)
def test_the_files_own_imports_are_used(imported, decorator, expected):
    source = f"from functools import {imported}\n@{decorator}\ndef f(key):\n    return key\n"
    assert_safe("cache", source, expected)


METHOD = """
@dataclass(frozen=True)
class Config:
    size: int = 8
class Tiles:
    def __init__(self, config):
        self.config, self.gain = config, 2.0
    @functools.cache
    def f(self, key):
        return np.full(self.config.size, key) * self.gain
tiles = Tiles(Config(size=9))
print(tiles.f(1).mean())
"""


def test_a_method_is_pure_while_its_attributes_stay_the_same():
    assert_safe("cache", METHOD, BOUNDED)
    assert_not_safe("cache", METHOD + "tiles.gain = 3\n", "`gain`")


@pytest.mark.parametrize(
    ("state", "read"),
    [
        ("tf.Variable(1.0)", "state * key"),
        ("tf.keras.layers.Dense(9)", "state.kernel * key"),
        ("model.weights[0]", "tf.gather(state, key)"),
        ("None", "np.random.default_rng(state).random(key)"),
    ],
)
def test_a_function_that_reads_a_librarys_state_is_not_pure(state, read):
    source = f"state = {state}\n@functools.cache\ndef f(key):\n    return {read}\n"
    assert_not_safe("cache", source, "main.py:")


@pytest.mark.parametrize(
    ("state", "read"),
    [
        ("parser.parse_args()", "np.ones(state.size) * key"),
        ("np.random.default_rng(0).normal(size=(9, 9)).astype('f')", "state.T[key] @ state"),
        ("{'size': 9}", "np.ones(state['size']) * key"),
        ("tf.random.normal([9, 9])", "tf.gather(state, key) * state.shape[0]"),
    ],
)
def test_a_function_that_reads_settings_or_fixed_data_is_pure(state, read):
    source = f"state = {state}\n@functools.cache\ndef f(key):\n    return {read}\n"
    assert_safe("cache", source, BOUNDED)


def test_a_constant_in_another_file_is_checked():
    source = "from settings import GAIN\n@functools.cache\ndef f(key):\n    return key * GAIN\n"
    assert_safe("cache", source, BOUNDED, settings="GAIN = 2\n")
    changed = "import numpy as np\nGAIN = np.ones(2)\ndef tune():\n    GAIN[0] = 2\n"
    assert_not_safe("cache", source, "settings.py:4", settings=changed)


def eviction(name):
    return [f"if len({name}) >= 8:", f"del {name}[next(iter({name}))]"]


GUARDED = """
kept = {}
def tile(x, y):
    key = (x, y)
    if key not in kept:
        kept[key] = np.full(9, x + y)  # store
    return kept[key]
print(tile(1, 2).sum())
"""
EARLY_RETURN = """
class Tiles:
    def __init__(self, size):
        self.size, self.kept = size, {}
    def tile(self, x):
        if x in self.kept:
            return self.kept[x]
        tile = np.full(self.size, x)
        self.kept[x] = tile  # store
        return tile
print(Tiles(9).tile(1).sum())
"""
WITH_GET = """
kept = {}
def tile(x):
    found = kept.get(x)
    if found is None:
        found = kept[x] = np.full(9, x)  # store
    return found
print(tile(1).sum())
"""
INLINE = """
kept = {}
for step in range(9):
    key = step // 3
    if key not in kept:
        kept[key] = np.full(9, key)  # store
    print(kept[key].sum())
"""


@pytest.mark.parametrize("source", [GUARDED, EARLY_RETURN, WITH_GET, INLINE])
def test_a_dict_that_caches_a_pure_result_is_bounded(source):
    assert_safe("items", source, eviction("self.kept" if "self" in source else "kept"))


@pytest.mark.parametrize(
    ("source", "because"),
    [
        (GUARDED + "print(len(kept))", "older entry"),
        (GUARDED + "print(kept[0, 0])", "older entry"),
        (GUARDED + "tile(1, 2)[0] = 1", "change a result"),
        (GUARDED + "import threading", "thread"),
        (GUARDED.replace("(x, y)\n", "x // 2\n"), "`x`"),
        (GUARDED.replace("np.full(9, x + y)", "np.random.rand(9)"), "`rand`"),
        (GUARDED.replace("x + y", "tile(x - 1, y)"), "evict"),
        (EARLY_RETURN.replace("self, x", "self, x, gain=1"), "arguments"),
        (EARLY_RETURN.replace("return tile", "return tile * 2"), "something else"),
        (INLINE.replace("9, key", "9, step"), "`step`"),
        (INLINE.replace("print(kept[key]", "key = 0; print(kept[key]"), "key"),
    ],
)
def test_a_dict_that_results_depend_on_is_not_safe(source, because):
    assert_not_safe("items", source, because)
