"""Programs in which the obvious patch for retracing or a growing graph changes the results."""

import pytest
from tracing_cases import SAFE, case

from tfleak.source.document import CannotEdit


def objection(trap, others=None):
    """Return the patch's risk, or the reason why there is no patch."""
    try:
        return trap.patch(others=others).risk or "It is called safe."
    except CannotEdit as error:
        return str(error)


def changed(name, old, new, **facts):
    """Return one of the safe programs with one piece of text replaced."""
    safe = SAFE[name]
    assert old in safe.text
    return type(safe)(safe.kind, safe.text.replace(old, new, 1), {**safe.facts, **facts})


def retraced(before="", body="pass", loop="pass", **facts):
    return case(
        "number",
        f"{before}\n"
        "@tf.function\n"
        "def update(rate):\n"
        f"    {body}\n"
        "    return w.assign_sub(rate * x)\n"
        "for step in range(900):\n"
        "    update(0.1 * step)  # site\n"
        f"    if step == 800:\n        {loop}\n",
        **facts,
    )


MODEL = "model = tf.keras.Sequential([tf.keras.layers.Dense(2)])"
NOISY = "class Noisy(tf.keras.layers.Layer):\n    def call(self, x): return x * GAIN\nGAIN = 1"
COUNTER = "class Counter:\n    def __init__(self): self.n = 1\n    def tick(self): self.n += 1"
SETTINGS = "class Settings:\n    n = learning_rate = 1\nc = Settings()"
DROP = "class Drop(tf.keras.layers.Dropout): pass\ndrop = Drop(0.0)"
COMPILED = MODEL + "\nGAIN = 1\nmodel.compile(loss=lambda a, b: GAIN * (a - b))"


def test_the_program_that_the_traps_are_made_from_is_safe():
    assert retraced(MODEL + "\ngain = 2", "w.assign(gain * model(w))").patch().argument
    assert retraced(SETTINGS, "w * c.n", "print(vars(c))").patch().argument
    assert retraced(DROP + "\n" + COMPILED, "model(drop(x, training=True))").patch().argument


@pytest.mark.parametrize(
    "trap, words",
    [
        (retraced(body="print('step')"), "`print`"),
        (retraced("seen = []", "seen.append(1)"), "`append`"),
        (retraced("calls = 0", "global calls; calls += 1"), "changes Python state"),
        (retraced("log = {}", "log['n'] = 1"), "changes Python state"),
        (retraced(body="w.assign_add(np.random.rand(3))"), "`rand`"),
        (retraced("rng = np.random.default_rng()", "w.assign(rng.normal(size=3))"), "`normal`"),
        (retraced("noise = np.random.rand", "w.assign(noise(3))"), "`noise`"),
        (retraced("import time", "w.assign_add(time.time())"), "`time`"),
        (retraced("import os", "w.assign(float(os.environ['GAIN']))"), "`os.environ`"),
        (retraced(body="w.assign(tf.random.normal([3], seed=1))"), "`normal`"),
        (retraced(body="w.assign(tf.nn.dropout(w, 0.1))"), "`dropout`"),
        (retraced(MODEL, "model(x)", has_random_ops=True), "random ops"),
        (retraced(MODEL, "model(x)", has_random_ops=None), "may have random ops"),
        (retraced(body="if rate > 3: return w"), "to be a Python value"),
        (retraced(body="tf.print(f'{rate:.2f}')"), "to be a Python value"),
        (retraced(body="w.assign(w * round(rate, 1))"), "to be a Python value"),
        (retraced(body="tf.cast(rate, tf.float64)"), "round it differently"),
        (retraced(body="w.assign(w * (1 - rate))", loop="update(0.5)"), "expects float64"),
        (retraced("gain = 1", "w.assign(w * gain)", "gain = 2"), "may change `gain`"),
        (retraced("step = 0", "w.assign(w * step)"), "may change `step`"),
        (retraced("mask = np.ones(3)", "w.assign(w * mask)", "mask[0] = 0"), "change `mask`"),
        (retraced("a = np.ones(3); b = a[:2]", "w.assign(w * a)", "b *= 2"), "change `a`"),
        (retraced("a = np.ones(3)", "w.assign(w * a)", "np.random.shuffle(a)"), "change `a`"),
        (retraced("cfg = {'k': 1}", "w.assign(w * cfg['k'])", "cfg['k'] = 2"), "change `cfg`"),
        (retraced("cfg = {'k': 1}", "w.assign(w * cfg['k'])", "cfg.update(k=2)"), "change `cfg`"),
        (retraced("ws = [w]", "w.assign(tf.add_n(ws))", "ws.append(x)"), "change `ws`"),
        (retraced("t = tf.ones(3)", "w.assign(w * t)", "t = t * 2"), "change `t`"),
        (retraced("t = tf.ones(3)", "w.assign(w * t)", "t *= 2"), "change `t`"),
        (
            retraced("k = 1\ndef grow():\n    global k\n    k += 1", "w.assign(w * k)", "grow()"),
            "change `k`",
        ),
        (retraced("k = 1\ndef get(): return k", "w.assign(w * get())", "k = 2"), "change `k`"),
        (retraced(COUNTER + "\nc = Counter()", "w.assign(w * c.n)", "c.tick()"), "change `n`"),
        (retraced(COUNTER + "\nc = Counter()", "c.tick()"), "changes Python state"),
        (retraced(COUNTER + "\nc = Counter()", "w.assign(w * c.n)", "c = Counter()"), "may change"),
        (retraced(SETTINGS, "w * c.n", "setattr(c, name, 2)"), "change `n`"),
        (retraced(SETTINGS, "w * c.n", "vars(c).update(n=2)"), "change `n`"),
        (retraced(SETTINGS, "w * c.n", "c.__dict__[name] = 2"), "change `n`"),
        (retraced("args = parser.parse_args()", "w * args.k[0]", "args.k.pop(0)"), "change `k`"),
        (retraced(SETTINGS, "c.learning_rate *= 0.9"), "changes Python state"),
        (retraced(DROP, "drop(x, training=True)", "drop.rate = 0.5"), "change a layer"),
        (retraced(DROP + "\nmode = len(x) > 3", "drop(x, training=mode)"), "turn on random"),
        (retraced(COMPILED, "model.compute_loss(x, x, x)", "GAIN = 2"), "change `GAIN`"),
        (retraced(body="tf.keras.backend.set_value(w, x)"), "`set_value`"),
        (retraced(body="tf.keras.metrics.Mean()"), "`Mean`"),
        (
            changed("integer_that_is_cast", "step = tf.c", "len(x[:step])\n    step = tf.c"),
            "reads a shape",
        ),
        (
            changed(
                "integer_times_floats",
                "x * step",
                "tf.range(3) + step * 1103515245 % 7",
                varying_dtypes=["int32"],
            ),
            "may overflow",
        ),
        (retraced(MODEL, "model(x)", "model.layers[0].trainable = False"), "change a layer"),
        (retraced(MODEL, "model(x)", "model.add(tf.keras.layers.ReLU())"), "change a layer"),
        (retraced(MODEL, "model.trainable_variables", "model.trainable = False"), "a layer"),
        (retraced(NOISY + "\nlayer = Noisy()", "layer(x)", "GAIN = 2"), "change `GAIN`"),
        (
            changed(
                "keras_model_and_optimizer",
                "print(train(",
                "def f(m): m.trainable = 0\nhook(f)\n(train(",
            ),
            "change a layer",
        ),
        (
            case(
                "number",
                """
                gain = 1
                @tf.function
                def update(rate):
                    return rate * w * gain
                def train():
                    for step in range(9):
                        update(0.1 * step)  # site
                train()
                gain = 2
                train()
                """,
            ),
            "change `gain`",
        ),
    ],
)
def test_a_trace_is_not_reused_if_tracing_again_made_a_difference(trap, words):
    assert words in objection(trap)


def test_a_setting_that_another_file_changes_is_noticed():
    trap = retraced("import settings", "w.assign(w * settings.GAIN)", "settings.anneal()")
    other = "GAIN = 1\ndef anneal():\n    global GAIN\n    GAIN /= 2\n"
    assert "change `GAIN`" in objection(trap, {"/job/settings.py": other})


@pytest.mark.parametrize(
    "name, old, new, words",
    [
        ("any_length", "rows * w)", "rows * w) / len(tokens)", "reads a shape"),
        ("any_length", "return", "if tokens.shape[0] == 50: return w\n    return", "reads a shape"),
        ("any_length", "return", "if tokens.shape.rank == 0: return w\n    return", "a shape"),
        ("any_length", "return", "if tokens.ndim == 0: return w\n    return", "reads a shape"),
        ("any_length", "rows * w", "tf.squeeze(rows)", "reads a shape"),
        ("def_in_a_loop", "0.1 * batch", "tf.random.normal([3])", "`normal`"),
        ("def_in_a_loop", "@tf.function", "@tf.function(autograph=epoch > 0)", "not yet known"),
        ("def_that_reads_the_loops_variable", ".numpy())", ".numpy()); rate /= 2", "sets `rate`"),
        ("def_that_reads_the_loops_variable", "0.9**epoch", "np.ones(3)", "may be an array"),
        ("def_that_reads_the_loops_variable", "print(step(x).numpy())", "keep(step)", "be passed"),
        (
            "def_in_a_function_that_a_loop_calls",
            "x[None]))",
            "x[None])); model.trainable = 0",
            "a layer",
        ),
        ("wrapped_method", "agent = Agent()", "agent = Agent(); agent._act(1)", "is also used"),
        ("factory", "make_step(w)", "make_step(tf.Variable(x))", "be passed"),
        ("dataset_with_a_map", "row * x", "row * epoch", "change `epoch`"),
        ("dataset_with_a_map", "row * x)", "row * x).shuffle(5, seed=1)", "other orders"),
        ("dataset_with_a_map", "row * x)", "row * x).cache()", "The cache"),
        ("dataset_with_a_map", "row * x", "tf.random.normal([3])", "`normal`"),
        ("dataset_with_a_map", "slices(rows)", "slices(w)", "`w` cannot be moved"),
        ("dataset_with_a_map", "    for batch", "    rows += 1\n    for batch", "change `rows`"),
        ("load_in_a_loop", "    print(", "    model.w.assign(1.0)\n    print(", "change the model"),
        ("load_in_a_loop", "x * day", "x * day, training=True", "change the model"),
        (
            "load_in_a_loop",
            "    print(",
            "    tf.saved_model.save(Scorer(), path)\n    print(",
            "replace",
        ),
        ("load_in_a_loop", "tf.saved_model.save(Scorer(), path)", "", "another process"),
        ("load_in_a_loop", "rows * self.w", "rows * self.w.assign_add(1.0)", "change the model"),
        ("pipeline", ", seed=day", "", "other orders"),
        ("pipeline", "seed=day", "seed=None", "other orders"),
        ("pipeline", ".batch(4)", ".cache()", "The cache"),
        ("pipeline", ".batch(4)", ".map(lambda a, b: a * day)", "change `day`"),
        ("pipeline", ".batch(4)", ".map(lambda a, b: tf.random.shuffle(a))", "`shuffle`"),
        (
            "pipeline",
            "    sess.run(it",
            "    features = 2 * features\n    sess.run(it",
            "`features`",
        ),
        ("pipeline", "        print(", "        features *= 2\n        print(", "`features`"),
        ("pipeline", "    del ", "    batches.append(batch)\n    del ", "may keep `batch`"),
        (
            "pipeline",
            "    features, l",
            "    if day: sess.run(batch)\n    features, l",
            "an earlier",
        ),
        ("pipeline", "iterator, batch\n", "iterator\nsess.run(tf.random.normal([]))\n", "`normal`"),
        ("pipeline", ".batch(4)", ".map(lambda a, b: a if a.shape[0] == 3 else -a)", "a shape"),
        (
            "pipeline",
            "    iterator =",
            "    if day > 800:\n        dataset = dataset.skip(2)\n    iterator =",
            "which branch",
        ),
        (
            "pipeline",
            "    del ",
            "    sess.run(dataset.reduce(0, lambda n, _: n + 1))\n    del ",
            "`dataset`",
        ),
        ("assignment", "tf.assign(w, value)", "tf.assign(w, w * value)", "is a tensor"),
        ("ops_inside_run", "tf.argmax(scores)", "tf.random_uniform([])", "`random_uniform`"),
        (
            "ops_inside_run",
            "    sess.run(tf.g",
            "    tf.Variable(1)\n    sess.run(tf.g",
            "`Variable`",
        ),
        ("copies_between_variables", "    print(", "    sources.reverse()\n    print(", "change"),
        (
            "list_of_copies_in_a_method",
            "        session.run(c",
            "        copies.pop()\n        session.run(c",
            "cannot tell",
        ),
        ("arrays_in_the_graph", "    print(", "    features *= 2\n    print(", "set again"),
        ("arrays_in_the_graph", "    print(", "    labels[0] = 2\n    print(", "change `labels`"),
        ("arrays_in_the_graph", "for epoch", "export(dataset)\nfor epoch", "cannot be fed"),
        ("saver", "Saver()", "Saver([w, v][: step + 1])", "change `step`"),
    ],
)
def test_nothing_leaves_a_loop_as_safe_unless_it_is_the_same_each_time(name, old, new, words):
    assert words in objection(changed(name, old, new))


@pytest.mark.parametrize(
    "kind, body, words",
    [
        (
            "graph",
            """
            for day in range(900):
                if day > 800:
                    score = tf.reduce_max(w)
                else:
                    score = tf.reduce_sum(w)  # site
                print(sess.run(score))
            """,
            "which branch",
        ),
        (
            "dataset",
            """
            for day in range(900):
                dataset = tf.data.Dataset.range(9).map(lambda i: i * 2)  # site
                for _ in range(day):
                    dataset = dataset.skip(1)
                print(list(dataset))
            """,
            "inner loop",
        ),
        (
            "graph",
            """
            if validates:
                scores = w * v
            for day in range(900):
                if validates:
                    print(sess.run(tf.argmax(scores)))  # site
            """,
            "does not set `scores`",
        ),
    ],
)
def test_ops_that_only_some_iterations_build_are_not_built_for_all(kind, body, words):
    assert words in objection(case(kind, body))
