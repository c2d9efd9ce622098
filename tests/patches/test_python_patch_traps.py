"""Edits to Python objects that look harmless and are not, beside similar ones that are."""

import pytest
from python_objects import HEADER, assert_not_safe, assert_safe, propose_for

HISTORY = """
{setup}
kept = []
for step in range(99):
    kept.append(np.ones(9))  # store
    {use}
"""
OPEN_CONFIG = """
class Config:
    def __init__(self, **given):
        self.window = 3
        self.__dict__.update(given)
config = Config(window=50)
"""


@pytest.mark.parametrize(
    ("setup", "use", "window"),
    [
        ("C = {'n': 3}", "print(kept[-C['n'] :], C)", "C['n']"),
        ("C = json.load(file)", "print(kept[-C['n'] :], C.get('m'))", "C['n']"),
        ("N = 3", "print(kept[-N - 1 : -1], kept[-N:])", "max((N + 1), N)"),
        ("", "if 2 <= len(kept): print(kept[-1])", "2"),
        ("import tempfile; out = tempfile.mkdtemp()", "print(kept[-1])", "1"),
    ],
)
def test_a_window_that_is_fixed(setup, use, window):
    assert_safe("items", HISTORY.format(setup=setup, use=use), [f"del kept[:-{window}]"])


@pytest.mark.parametrize(
    ("setup", "use", "because"),
    [
        ("", "print(kept[-0:], kept[-2])", "not positive"),
        ("N = -3", "print(kept[-N:])", "not positive"),
        ("N = tf.Variable(3)", "print(kept[-N:])", "may vary"),
        ("C = {'n': 3}", "C['n'] += 1; print(kept[-C['n'] :])", "may vary"),
        ("C = {'n': 3}", "C.update(load(step)); print(kept[-C['n'] :])", "may vary"),
        ("C = load()", "C.get('a')['n'] = step; print(kept[-C['a']['n'] :])", "may vary"),
        ("a = parser.parse_args()\nif a.quick: a.n = 2", "print(kept[-a.n :])", "may vary"),
        ("a = parser.parse_args()", "setattr(a, key, step); print(kept[-a.n :])", "may vary"),
        (OPEN_CONFIG, "print(kept[-config.window :])", "may vary"),
        ("", "kept[-2:] += [1]", "any item"),
        ("import tempfile; f = tempfile.NamedTemporaryFile()", "print(kept[-1])", "is freed"),
    ],
)
def test_a_window_that_only_looks_fixed(setup, use, because):
    assert_not_safe("items", HISTORY.format(setup=setup, use=use), because)


MONITOR = """
class Monitor:
    def __init__(self, window, kept=[]):
        self.window = window
        self.kept = {made}
    def add(self, item):
        self.kept.append(item)  # store
    @property
    def growing(self):
        return self.window * self.steps
    def mean(self):
        return np.mean(self.kept[-self.{window} :])
short, long = Monitor(2), Monitor(9)
"""


def test_a_list_that_objects_share_keeps_the_longest_of_their_windows():
    assert_safe("items", MONITOR.format(made="kept", window="window"), ["del self.kept[:-9]"])


def test_a_property_is_not_a_fixed_window():
    assert_not_safe("items", MONITOR.format(made="[]", window="growing"), "may vary")


def test_a_list_in_a_dataclass_field_of_lists_is_trimmed():
    source = """
    @dataclass
    class Log:
        window: int
        kept: dict = field(default_factory=lambda: {"loss": [], "maps": []})
        def add(self, heat):
            self.kept["maps"].append(heat)  # store
        def recent(self):
            return np.mean(self.kept["maps"][-self.window :]), sum(self.kept["loss"])
    log = Log(parser.parse_args().window)
    """
    assert_safe("items", source, ['del self.kept["maps"][:-self.window]'])
    assert_not_safe("items", source + "print(log.kept)", "any item")


def test_the_locals_of_a_closure_have_the_list():
    source = """
    def main():
        kept = []
        def step():
            kept.append(np.ones(9))  # store
            print("{kept}".format(**locals()))
    """
    assert_not_safe("items", source, "`locals`")


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    kept.append(float(line))  # store\nexcept ValueError:\n    print('bad')",
        "ids = defaultdict(int)\nkept.append(ids[word])  # store\nprint(len(ids))",
        "class A:\n    @property\n    def fresh(self): print(1)\nkept.append(a.fresh)  # store",
    ],
)
def test_an_unread_store_stays_if_making_its_item_has_an_effect(source):
    assert_safe("items", "kept = []\n" + source, ["del kept[:-1]"])


CACHED = """
import itertools, re, scipy.signal
{setup}
@functools.cache
def f(key, seen=[]):
    return {result}
{use}
"""
SEED_OPTION = "parser.add_argument('--data-seed'{})\nargs = parser.parse_args()"


def cached(result="np.ones(key)", setup="", use="print(sum(f(1)))"):
    return CACHED.format(setup=setup, result=result, use=use)


@pytest.mark.parametrize(
    "source",
    [
        cached("np.meshgrid(GRID, GRID)", "GRID = np.arange(9)"),
        cached("np.zeros(SHAPE)", "N = 9\nSHAPE = (N, N * 2)\nlibrary.build(SHAPE)"),
        cached("np.add.outer(np.ones(key), np.ones(len(re.findall('a', key))))"),
        cached("tf.image.resize(key, (3, 3), tf.image.ResizeMethod.AREA)"),
        cached(
            "np.random.default_rng(args.data_seed).normal(0, args.noise, key)",
            SEED_OPTION.format(", default=0"),
        ),
        cached(use="scipy.signal.convolve(x, f(1)); np.kron(x, f(1))"),
        cached(use="def g():\n    yield f(1)\ntf.data.Dataset.from_generator(lambda: g())"),
    ],
)
def test_a_cached_function_that_is_pure(source):
    assert_safe("cache", source, ["@functools.lru_cache(maxsize=8)"])


@pytest.mark.parametrize(
    ("source", "because"),
    [
        (cached("(n for n in range(key))"), "iterator"),
        (cached("zip(range(key), range(key))"), "iterator"),
        (cached("np.fromiter(source, float, 3)", "source = itertools.count()"), "`source`"),
        (cached("list(source)", "source = open('a')"), "`source`"),
        (cached("list(zip(s, key))", "def g():\n    yield np.ones(1)\ns = g()"), "`s`"),
        (cached("data[key] * 2", "data = np.load('a', mmap_mode='r')"), "`data`"),
        (cached("seen.append(key) or len(seen)"), "`seen`"),
        (cached("tf.truncated_normal([key])"), "`truncated_normal`"),
        (cached("np.random.default_rng(args.data_seed).random()", SEED_OPTION.format("")), "rng"),
        (cached("key * a.gain", "a = p.parse_args()\nvars(a).update(load())"), "`gain`"),
        (
            cached(
                "Row(key)",
                "@dataclass\nclass Row:\n    k: int\n    x: float = field(default_factory=draw)",
            ),
            "`Row`",
        ),
    ],
)
def test_a_cached_function_that_has_hidden_state(source, because):
    assert_not_safe("cache", source, because)


def by_hand(*lines):
    return "kept = {}\ndef tile(k):\n" + "".join(f"    {line}\n" for line in lines)


STORE = "kept[k] = v  # store"


@pytest.mark.parametrize(
    "lines",
    [
        ["try: return kept[k]", "except KeyError:", "  v = np.ones(k)", f"  {STORE}", "  return v"],
        ["if k in kept: v = kept[k]", "else:", "  v = np.ones(k)", f"  {STORE}", "return v"],
        ["v = kept.get(k)", "if v is not None: return v", "v = np.ones(k)", STORE, "return v"],
    ],
)
def test_a_dict_that_only_returns_what_it_finds_is_bounded(lines):
    assert_safe("items", by_hand(*lines), ["if len(kept) >= 8:", "del kept[next(iter(kept))]"])


@pytest.mark.parametrize(
    "lines",
    [
        ["if k not in kept:", "  v = np.ones(k)", f"  {STORE}", "  return None", "return kept[k]"],
        ["if k in kept: raise ValueError('twice')", "v = np.ones(k)", STORE, "return v"],
        ["v = kept.get(k, 0) + np.ones(3)", STORE, "return v"],
        ["v = kept.get(k)", "if v is None: v = np.ones(k)", "else: v = v + 1", STORE, "return v"],
    ],
)
def test_a_dict_that_counts_or_finds_duplicates_is_not_a_cache(lines):
    assert_not_safe("items", by_hand(*lines), "something else")


def test_a_dict_that_skips_new_keys_is_not_a_cache():
    source = """
    kept = {}
    for key in keys:
        if key not in kept:
            kept[key] = np.ones(9)  # store
            continue
        print("duplicate", key)
    """
    assert_not_safe("items", source, "older entry")


def test_a_dict_in_an_object_that_is_saved_is_not_bounded():
    source = """
    class Tiles:
        def __init__(self):
            self.kept = {}
        def tile(self, k):
            if k not in self.kept:
                self.kept[k] = np.ones(k)  # store
            return self.kept[k]
    pickle.dump(Tiles(), file)
    """
    assert_not_safe("items", source, "all of the object")


@pytest.mark.parametrize(
    "after",
    [
        "tf.keras.applications.mobilenet.preprocess_input(whole)",
        "tf.nest.map_structure(normalize, whole)",
        "same = whole.conj(); same *= 2",
        "best = max(kept[0][0], kept[1][0], key=np.sum); best *= 2",
        "for row in sum(kept, []): row *= 2",
    ],
)
def test_a_slice_that_is_written_indirectly(after):
    source = f"""
    kept = []
    for step in range(9):
        whole = np.ones(9)  # made
        kept.append([whole[:2]])  # store
        {after}
    """
    assert_not_safe("slice", source, "may write")


@pytest.mark.parametrize(
    ("after", "end"),
    [
        ("sentry_sdk.capture_exception()", ""),
        ("pass", "logging.error('failed', extra={'error': kept[0]})"),
        ("pass", "class Bad(ValueError):\n    def show(self): report(self)\nkept[0].show()"),
        ("pass", "class Log:\n    def error(self, *parts): report(parts)\nLog().error(kept[0])"),
    ],
)
def test_a_traceback_that_is_read_indirectly(after, end):
    source = (
        "kept = []\ntry:\n    work()\nexcept ValueError as error:\n"
        f"    kept.append(error)  # store\n    {after}\n{end}\n"
    )
    assert_not_safe("exception", source, "traceback")


FIGURE = "import matplotlib.pyplot as plt\nfor step in range(9):\n    fig = plt.figure()\n    {}\n"


@pytest.mark.parametrize("use", ["series.plot()", "pdf.savefig()", "wandb.log({'chart': plt})"])
def test_a_figure_stays_open_while_a_library_uses_the_current_one(use):
    source = HEADER + FIGURE.format(use)
    [candidate], _ = propose_for("figure", source)
    assert candidate.texts == {"/job/main.py": source + "    plt.close(fig)\n"}


def test_a_figure_that_shows_itself_has_to_stay_open():
    assert_not_safe("figure", FIGURE.format("fig.show()"), "`show`")


FUTURES = """
kept = []
for future in futures:
    error = future.exception()
    if {test}:
        kept.append((future, error))  # store
        continue
    print(future.result())
print(len(kept), str(kept[0][1]))
"""


def test_the_exception_of_a_future_loses_its_traceback():
    expected = ["kept.append((future, error.with_traceback(None)))"]
    assert_safe("exception", FUTURES.format(test="error"), expected)
    assert_safe("exception", FUTURES.format(test="error is not None"), expected)


@pytest.mark.parametrize(
    ("source", "because"),
    [
        (FUTURES.format(test="is_logged"), "cannot find"),  # It may be None.
        (FUTURES.format(test="error").replace("continue", "pass"), "may raise it"),
        (FUTURES.format(test="error") + "futures[0].result()", "may raise it"),
        (FUTURES.format(test="error") + "raise futures[0].exception()", "may raise it"),
    ],
)
def test_the_exception_of_a_future_that_may_be_raised_is_not_safe(source, because):
    assert_not_safe("exception", source, because)


WRAPPED = """
class Bank:
    def __init__(self):
        self.f = functools.lru_cache(maxsize=None)(self.compute)
    def compute(self, key, seed=None):
        return np.ones(key)
bank = Bank()
print(bank.f(9).sum())
"""


@pytest.mark.parametrize("wrapper", ["lru_cache(maxsize=None)", "cache"])
def test_a_cache_that_is_made_by_a_call_is_bounded(wrapper):
    source = WRAPPED.replace("lru_cache(maxsize=None)", wrapper)
    assert_safe("cache", source, ["self.f = functools.lru_cache(maxsize=8)(self.compute)"])


@pytest.mark.parametrize(
    ("source", "because"),
    [
        (WRAPPED.replace("np.ones", "np.random.default_rng(seed).random"), "`default_rng`"),
        (WRAPPED.replace("(self.compute)", "(library.compute)"), "cannot see what"),
        (WRAPPED + "bank.f(9)[0] = 2", "change a result"),
        (WRAPPED + "print(bank.f.cache_info())", "more than call"),
    ],
)
def test_a_cache_that_is_made_by_a_call_is_checked_too(source, because):
    assert_not_safe("cache", source, because)
