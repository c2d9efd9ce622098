import pytest
from python_objects import assert_not_safe, assert_safe

LOOP = """
kept = []
for step in range(9):
    whole = np.ones((9, 9))  # made
    {before}
    kept.append(whole[:, 0])  # store
    {after}
{end}
"""


def loop(before="pass", after="pass", end=""):
    return LOOP.format(before=before, after=after, end=end)


@pytest.mark.parametrize(
    "parts",
    [
        {"before": "whole /= 2"},
        {"before": "whole[0] = 1"},
        {"before": "for i in range(9): whole[i][:2] += whole.mean()"},
        {"before": "np.clip(whole, 0, 1, out=whole)"},
        {"after": "total = float(whole.sum()) + np.abs(whole).max()"},
        {"after": "tf.keras.Sequential([])(whole); model.predict(whole)"},
        {"end": "table = np.stack(kept); table /= 2; print(len(kept), kept[-1][0])"},
        {"end": "print(sum(row.mean() for row in kept), np.mean(kept, axis=0))"},
        {"end": "for i, row in enumerate(kept): print(i, row @ row)"},
        {"end": "kept.sort(key=lambda row: row.sum())"},
        {"end": "def rows():\n    yield kept[0]\ntf.data.Dataset.from_generator(rows)"},
        {"end": "random.choice(kept).copy().sort()"},
    ],
    ids=str,
)
def test_a_slice_that_is_only_read_is_copied(parts):
    assert_safe("slice", loop(**parts), ["kept.append(whole[:, 0].copy())"])


@pytest.mark.parametrize(
    "parts",
    [
        {"after": "whole /= 2"},
        {"after": "whole[0, 0] = 2"},
        {"after": "whole.fill(0)"},
        {"after": "np.exp(whole, whole)"},
        {"after": "np.clip(whole, 0, 1, out=whole)"},
        {"after": "flat = whole.reshape(-1); flat[0] = 2"},
        {"after": "np.asarray(whole).T[0] += 1"},
        {"after": "np.random.shuffle(whole)"},
        {"after": "library.normalize(whole)"},
        {"after": "kept[-1] *= 2; print(whole.sum())"},
        {"before": "alias = whole", "after": "alias[:] = 0"},
        {"after": "scale(whole)", "end": "def scale(x):\n    x *= 2"},
        {"end": "for row in kept: row -= 1"},
        {"end": "print(kept[0].base.sum())"},
    ],
    ids=str,
)
def test_a_slice_whose_memory_may_be_written_is_not_safe(parts):
    assert_not_safe("slice", loop(**parts), "may write")


def test_an_array_may_be_written_by_the_function_that_makes_it():
    source = """
    def load(seed):
        audio = np.random.default_rng(seed).random(99)  # made
        audio -= audio.mean()
        return audio
    kept = [load(seed)[:9] for seed in range(9)]
    """
    assert_safe("slice", source, ["kept = [load(seed)[:9].copy() for seed in range(9)]"])


def test_a_write_above_the_cut_is_not_safe_if_an_inner_loop_repeats_both():
    source = """
    kept = []
    for step in range(9):
        whole = np.ones((9, 9))  # made
        for row in range(2):
            whole *= 2
            kept.append(whole[row])  # store
    """
    assert_not_safe("slice", source, "may write")


def test_a_generator_that_changes_what_it_has_yielded_is_not_safe():
    source = """
    def batches():
        while True:
            whole = np.ones((9, 9))  # made
            yield whole
            whole[:] = 0
    kept = [batch[0] for batch in batches()]
    """
    assert_not_safe("slice", source, "may write")


@pytest.mark.parametrize(
    ("store", "expected"),
    [
        ("kept[step] = whole[0]", "kept[step] = whole[0].copy()"),
        ("kept.append((names[:2], whole[:2]))", "kept.append((names[:2], whole[:2].copy()))"),
        ("kept.append({'a': whole[-1]})", "kept.append({'a': whole[-1].copy()})"),
        ("kept.append(Row(step, whole[1]))", "kept.append(Row(step, whole[1].copy()))"),
        ("kept.append(Pair(b=whole[1]))", "kept.append(Pair(b=whole[1].copy()))"),
        ("kept.append(Clip(whole[1]))", "kept.append(Clip(whole[1].copy()))"),
        ("kept.append(np.asarray(whole[1]))", "kept.append(np.asarray(whole[1]).copy())"),
        ("kept.extend(whole[:2])", "kept.extend(whole[:2].copy())"),
        ("kept += [whole[0][:2]]", "kept += [whole[0][:2].copy()]"),
        ("row = whole[0]; kept.append(row)", "row = whole[0].copy(); kept.append(row)"),
        ("kept.append(whole[0].ravel())", "kept.append(whole[0].copy().ravel())"),
        (
            "kept.append((whole[0].sum(), whole[1]))",
            "kept.append((whole[0].sum(), whole[1].copy()))",
        ),
        ("kept.append(first(whole))", "return x[0].copy()"),
    ],
)
def test_each_way_of_storing_a_slice(store, expected):
    source = f"""
    @dataclass
    class Row:
        step: int
        values: np.ndarray
    class Clip:
        def __init__(self, head):
            self.head = head
    Pair = namedtuple("Pair", "a b")
    def first(x):
        return x[0]
    kept, names = [], "abc"
    for step in range(9):
        whole = np.ones((9, 9))  # made
        {store}  # store
    """
    assert_safe("slice", source, [expected])


def test_a_slice_is_followed_through_methods_and_a_comprehension():
    source = """
    class Encoder:
        def embed(self, batch):
            states = self.model.predict(batch)  # made
            return states[:, 0, :]
    def main(encoder, batches):
        kept = [encoder.embed(batch) for batch in batches]
        print(np.concatenate(kept).shape)
    """
    assert_safe("slice", source, ["return states[:, 0, :].copy()"])


def test_a_tensor_stays_a_tensor():
    source = """
    kept = []
    for batch in dataset:  # made
        kept.append(batch[0])  # store
    """
    assert_safe("tensor", source, ["kept.append(tf.raw_ops.DeepCopy(x=batch[0]))"])


def test_a_tensor_under_a_tape_is_not_safe():
    source = """
    kept = []
    with tf.GradientTape():
        kept.append(model(x)[0])  # store
    """
    assert_not_safe("tensor", source, "gradient")
