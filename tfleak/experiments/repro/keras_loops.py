"""Recipes for the memory that Keras leaves behind when it is called in a loop."""

from tfleak.experiments.repro.draft import CannotRebuild, Draft, Original
from tfleak.experiments.repro.script_text import loop
from tfleak.experiments.repro.signature import OWN_CODE

_DATA = "data = np.ones([8, 256], np.float32)"
_BUILD = [
    "layers = [tf.keras.layers.Dense(256) for _ in range(6)]",
    "model = tf.keras.Sequential([tf.keras.Input([256]), *layers])",
]
_COMPILE = 'model.compile("adam", "mse")'
_SEQUENCE = [
    "",
    "",
    "class Batches(tf.keras.utils.Sequence):",
    "    def __len__(self):",
    "        return 2",
    "",
    "    def __getitem__(self, index):",
    "        return data, data",
    "",
    "",
]


def build_in_loop(original: Original) -> Draft:
    trial = [*_BUILD, _COMPILE, "model.fit(data, data, verbose=0)"]
    if OWN_CODE in original.signature.holders:
        body = [_DATA, "kept = []", *loop("trial", 12, [*trial, "kept.append(model)"])]
    else:
        body = [_DATA, *loop("trial", 20, [*trial, "gc.collect()"])]
    return Draft(
        "Each Keras model that is built in a loop leaves memory behind.",
        body,
        graph_mode=original.has_one_graph,
    )


def compile_in_loop(original: Original) -> Draft:
    trial = [_COMPILE, "model.train_on_batch(data, data)", "gc.collect()"]
    return Draft(
        "Each time that a Keras model is compiled, some of its old step is left behind.",
        [_DATA, *_BUILD, *loop("trial", 50, trial)],
        graph_mode=original.has_one_graph,
    )


def call_in_loop(original: Original) -> Draft:
    name = original.repeats("fit", "evaluate", "predict")[0].kind
    if not any(repeat.kind == "py_function" for repeat in original.process.repeats):
        raise CannotRebuild("what the call leaves depends on the model and its data")
    return Draft(
        f"Each call of a Keras model's {name}() on a Sequence registers functions for good.",
        [
            _DATA,
            *_BUILD,
            _COMPILE,
            *_SEQUENCE,
            *loop("call", 150, [f"model.{name}(Batches(), verbose=0)"]),
        ],
    )
