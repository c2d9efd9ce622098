import pytest
from python_objects import assert_not_safe, assert_safe, outcome

LOOP = """
WINDOW = 20
args = parser.parse_args()
def smooth(values, n=7):
    return np.mean(values[-n:])
kept = []
for step in range(99):
    kept.append(np.ones(9))  # store
    {use}
{end}
"""


def loop(use="print(kept[-1])", end=""):
    return LOOP.format(use=use, end=end)


@pytest.mark.parametrize(
    ("use", "window"),
    [
        ("print(kept[-1])", "1"),
        ("if kept and not kept is None: print(kept[-3:-1], kept[-2])", "3"),
        ("print(np.mean(kept[-WINDOW:]), kept[-1])", "WINDOW"),
        ("print(kept[-args.window :])", "args.window"),
        ("print(kept[-2 * WINDOW :])", "(2 * WINDOW)"),
        ("print(kept[-(2 * WINDOW) :])", "(2 * WINDOW)"),
        ("print(kept[-WINDOW:], kept[-30])", "max(WINDOW, 30)"),
        ("if len(kept) >= WINDOW: print(kept[-WINDOW:])", "WINDOW"),
        ("if len(kept) > WINDOW: print(kept[-WINDOW:])", "(WINDOW + 1)"),
        ("if len(kept) > 5: print(kept[-5:])", "6"),
        ("print(sum(kept[-5:]) / min(len(kept), 5))", "5"),
        ("print(smooth(kept), smooth(kept, n=9))", "9"),
        ("print(smooth(kept, WINDOW))", "WINDOW"),
        ("alias = kept; print(alias[-4])", "4"),
    ],
)
def test_a_list_is_trimmed_to_what_is_read(use, window):
    assert_safe("items", loop(use), [f"del kept[:-{window}]"])


@pytest.mark.parametrize(
    ("parts", "because"),
    [
        ({"end": "print(np.median(kept))"}, "any item"),
        ({"end": "print(kept[0])"}, "any item"),
        ({"end": "print(kept[:-1])"}, "any item"),
        ({"end": "print(kept[-3::-1])"}, "any item"),
        ({"end": "for item in kept: print(item)"}, "any item"),
        ({"end": "def save():\n    pickle.dump({'all': kept}, file)"}, "any item"),
        ({"end": "state = {'a': kept}; print(state['a'][3])"}, "any item"),
        ({"end": "kept.pop(); print(kept[-1])"}, "any item"),
        ({"end": "del kept[-1]"}, "any item"),
        ({"end": "kept[3] = 0"}, "by its key"),
        ({"end": "print(len(kept))"}, "smaller length"),
        ({"use": "if len(kept) % 10 == 0: print(kept[-1])"}, "smaller length"),
        ({"use": "print(kept[-step:])"}, "may vary"),
        ({"use": "print(smooth(kept, step))"}, "may vary"),
        ({"use": "print(kept[-WINDOW:]); WINDOW += 1"}, "may vary"),
        ({"use": "print(kept[-args.window :]); args.window = step"}, "may vary"),
        ({"use": "if args.window: print(kept[-args.window :])"}, "may vary"),
        ({"use": "print(kept[-optimizer.iterations :])"}, "may vary"),
        ({"end": "print(globals()['kept'])"}, "globals"),
        ({"end": "import weakref"}, "weakref"),
    ],
    ids=str,
)
def test_a_list_whose_older_items_may_matter_is_not_safe(parts, because):
    assert_not_safe("items", loop(**parts), because)


def test_a_read_in_another_file_is_found():
    other = "import main\ndef plot():\n    return list(main.kept)\n"
    assert_not_safe("items", loop(), "plots.py:3", plots=other)


def test_a_list_and_its_window_may_be_imported():
    source = """
    import state
    from state import WINDOW, kept
    kept.append(np.ones(9))  # store
    print(kept[-WINDOW:], kept[-state.LONGER :])
    """
    state = "WINDOW, LONGER = 2, 5\nkept = []\n"
    assert_safe("items", source, ["del kept[:-max(WINDOW, state.LONGER)]"], state=state)
    assert_not_safe("items", source, "state.py:4", state=state + "def f():\n    return sum(kept)")
    widens = "def widen():\n    global LONGER\n    LONGER *= 2"
    assert_not_safe("items", source, "may vary", state=state + widens)


MONITOR = """
class Monitor(tf.keras.callbacks.Callback):
    def __init__(self, window=4):
        super().__init__()
        self.window = window
        self.kept = []
    def on_train_batch_end(self, batch, logs=None):
        self.kept.append(self.model.get_weights())  # store
    def drift(self):
        return np.std(self.kept[-self.window :])
monitor = Monitor(window=6)
model.fit(data, callbacks=[monitor])
print(monitor.drift(), monitor.kept[-1])
"""


def test_an_attribute_is_trimmed_to_its_objects_window():
    assert_safe("items", MONITOR, ["del self.kept[:-self.window]"])


@pytest.mark.parametrize(
    ("source", "because"),
    [
        (MONITOR + "monitor.window += 1", "may vary"),
        (MONITOR + "pickle.dumps(monitor)", "all of the object"),
        (MONITOR + "print(vars(monitor))", "all of the object"),
        (MONITOR + "print(monitor.__dict__)", "all of the object"),
        (MONITOR + "print(getattr(monitor, name))", "all of the object"),
        (MONITOR + "print(getattr(monitor, 'kept'))", "by its name"),
        (MONITOR + "class Full(Monitor):\n    def all(self): return sum(self.kept)", "any item"),
        (MONITOR.replace("callbacks.Callback", "layers.Layer"), "may read or save"),
        (MONITOR.replace("kept = []", "kept = load()"), "may be read elsewhere"),
    ],
)
def test_an_attribute_that_may_be_read_whole_is_not_safe(source, because):
    assert_not_safe("items", source, because)


STATE = """
@dataclass
class State:
    window: int = 3
    kept: list = field(default_factory=list)
def step(state):
    state.kept.append(np.ones(9))  # store
    return np.mean(state.kept[-state.window :])
def main():
    run = State(window=5)
    print(step(run))
"""


def test_a_dataclass_is_trimmed_unless_it_is_printed():
    assert_safe("items", STATE, ["del state.kept[:-state.window]"])
    assert_not_safe("items", STATE + "    print(run)", "object")


def test_a_list_is_followed_into_the_helper_that_adds_to_it():
    source = """
    def record(history, value):
        history.append(value)
    def train(window=4):
        kept = []
        record(kept, np.ones(9))
        print(kept[-window:])
    train()
    """
    assert_safe("items", source, ["del history[:-4]"])


def test_one_list_in_a_dict_is_trimmed():
    source = """
    kept = {"loss": [], "masks": []}
    for step in range(9):
        kept["loss"].append(step)
        kept["masks"].append(np.ones(9))  # store
    print(sum(kept["loss"]), kept["masks"][-2:])
    """
    assert_safe("items", source, ['del kept["masks"][:-2]'])
    assert_not_safe("items", source + "print(kept)", "any item")
    assert_not_safe("items", source + "print([v[0] for v in kept.values()])", "any item")


@pytest.mark.parametrize(
    ("made", "store", "expected"),
    [
        ("[]", "kept.append(output.numpy())", []),
        ("[]", "kept.append((step, model(output)))", ["model(output)"]),
        ("[]", "kept.append((f(step), g(step)))", ["del kept[:-1]"]),
        ("{}", "kept[step] = output", []),
    ],
)
def test_a_container_that_is_never_read_is_not_filled(made, store, expected):
    source = f"""
    kept = {made}
    for step in range(9):
        output = work()
        {store}  # store
    """
    safety, added, _ = outcome("items", source)
    assert (safety, list(filter(None, added))) == ("safe", expected)
