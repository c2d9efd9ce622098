"""Recipes for TF1 graphs and sessions that grow."""

from collections import Counter

from tfleak.experiments.repro.draft import Draft, Original
from tfleak.experiments.repro.script_text import loop

_SESSION = ["session = tf.Session()", "session.run(tf.global_variables_initializer())"]


def graph_growth(original: Original) -> Draft:
    """Write a script that adds the same sort of op to the graph as the job did, in every step."""
    op_counts: Counter[str] = Counter()
    for repeat in original.repeats("graph-op"):
        op_counts += Counter(repeat.ops)

    def has_op(*prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in op_counts)

    variables = "variables = [tf.Variable(tf.zeros([8])) for _ in range(16)]"
    if has_op("SaveV", "RestoreV"):
        what, setup = "A new Saver", [variables]
        step = ['tf.train.Saver().save(session, folder.name + "/model", write_meta_graph=False)']
    elif has_op("Iterator", "OneShotIterator"):
        what = "A new get_next()"
        setup = ["dataset = tf.data.Dataset.from_tensors(1.0).repeat()"]
        setup.append("iterator = tf.data.make_one_shot_iterator(dataset)")
        step = ["session.run([iterator.get_next() for _ in range(32)])"]
    elif has_op("VarHandleOp", "VariableV"):
        what, setup = "A new variable", []
        step = [variables, "session.run(tf.variables_initializer(variables))"]
    elif has_op("Assign"):
        what, setup = "A new assign op", [variables]
        step = ["session.run([each.assign(np.ones(8)) for each in variables])"]
    else:
        what, setup = "A new op", ["x = tf.placeholder(tf.float32, [])"]
        step = ["session.run([x * number for number in range(32)], {x: 1.0})"]
    title = f"{what} in every step makes the graph grow, and a graph never drops a node."
    return Draft(title, [*setup, *_SESSION, *loop("step", 120, step)], graph_mode=True)


def open_sessions(original: Original) -> Draft:
    setup = ["variable = tf.Variable(tf.random.uniform([512, 512]))"]
    step = ["session = tf.InteractiveSession()", "session.run(variable.initializer)"]
    if "Interactive" not in original.repeats("session")[0].activity.name:
        setup.append("kept = []")
        step = ["session = tf.Session()", step[1], "kept.append(session)"]
    title = "Each session that is left open keeps its own copy of every variable."
    return Draft(title, [*setup, *loop("step", 60, step)], graph_mode=True)


def open_partial_runs(original: Original) -> Draft:
    step = [
        "handle = session.partial_run_setup([first, second], [x, y])",
        "session.partial_run(handle, first, {x: 1.0})  # `second` is never run",
    ]
    body = [
        "x, y = tf.placeholder(tf.float32, []), tf.placeholder(tf.float32, [])",
        "hidden = tf.fill([512, 512], x)",
        "first, second = tf.reduce_sum(hidden), tf.reduce_sum(hidden * y)",
        _SESSION[0],
        *loop("step", 100, step),
    ]
    title = "A session keeps the tensors of every partial run that is not finished."
    return Draft(title, body, graph_mode=True)
