"""Rules about models that are built, loaded, compiled or run inside a loop."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import (
    SAME_KIND,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    repeated_call_site,
    rule,
)
from tfleak.analysis.rules.tensorflow._links import (
    COMPILED_FUNCTIONS,
    KERAS_RUNS,
    SIDE_EFFECTS_OF_MODELS,
    TABLES,
    describe_registered_gradients,
    grows_in,
    link_strength,
    traces_of_new_objects,
)
from tfleak.recording.events import Keeper
from tfleak.report import Kind
from tfleak.report.fix_wording import callee
from tfleak.report.fixes import Advice, Effect, Fix, Hoist, Hoisted, either
from tfleak.report.words import size

# A graph that has grown by this factor has gained at least one more model.
_GRAPH_GROWTH = 2

# Keras models that are built or loaded in every repetition

_OWN_PROCESS = Advice(
    'Build and use each model in a process of its own, with `multiprocessing.get_context("spawn")`.'
)
_SWAP_WEIGHTS = Advice(
    "build one model before the loop, and give it each set of weights with `load_weights`. If"
    " you train it, that changes results unless you also reset the optimizer's variables.",
    effect=Effect.POSSIBLE,
)
# `set_weights` leaves the optimizer's step count and moments as the previous round left them.
_RESET_MODEL = Advice(
    "reuse one model: call `optimizer.build(model.trainable_variables)`, save the values of"
    " `model.variables` and `optimizer.variables`, and `assign` both back each time. That changes"
    " results: every model starts from the same weights.",
    effect=Effect.OTHER,
)


@rule(
    Kind.KERAS_MODELS,
    cause="A loop builds or loads Keras models.",
    fix="Store scores, or give each model a process.",
    supersedes=SIDE_EFFECTS_OF_MODELS,
)
def keras_models(case: Case) -> Explanation | None:
    built = case.repeated("model")
    if not built:
        return None
    keeper = case.process.keeper_of({repeated.activity.id for repeated in built})
    side_effects = case.repeated(*KERAS_RUNS, "graph-op") + traces_of_new_objects(case)
    strength = link_strength(case, built + side_effects, keeper)
    if strength is None:
        return None
    stored = keeper if keeper and case.keeps_pace(built[0].alive) else None
    return Explanation(
        strength, partial(_describe_keras_models, built[0], stored), group_keys=[SAME_KIND]
    )


def _describe_keras_models(
    first: RepeatedCall, stored: Keeper | None, footprint: Footprint
) -> Description:
    process = footprint.main_case.process
    verb = "loaded" if "load" in first.activity.name else "built"
    evidence = [
        f"This line has {verb} {first.count:,} models, and each has left about"
        f" {size(footprint.held / first.count)} behind."
    ]
    if stored:
        evidence.append(
            f"They are kept by {keepers.describe_keeper(stored)}. "
            "Neither `clear_session()` nor `gc.collect()` frees a model that is still referred to."
        )
        store_scores = Advice(
            "Store each model's score, or the path of its saved file, in"
            f" `{stored.reference.expression}`, and not the model or anything that refers to it,"
            " such as its `History`."
        )
        fixes: list[Fix] = [store_scores]
    else:
        evidence.append(_why_dropped_models_stay(footprint.main_case, first))
        pinned = describe_registered_gradients(footprint.main_case)
        evidence += pinned + remedies.describe_useless_calls(process)
        can_be_cleared = remedies.clear_session_would_work(process) and not pinned
        fixes = _fixes_for_dropped_models(process, first, can_be_cleared)
    return Description(
        summary=f"a new Keras model is {verb} again and again",
        evidence=evidence,
        fixes=fixes,
        call=first.call,
        kept_by=stored.reference.expression if stored else None,
    )


def _why_dropped_models_stay(case: Case, built: RepeatedCall) -> str:
    keeper = keepers.collection_of(case, {built.activity.id})
    if keeper and case.keeps_pace(built.alive):
        return f"They are kept by {keepers.describe_keeper(keeper)}."
    process = case.process
    nodes = process.timeline.graph_nodes
    if process.graph_grows and nodes[-1] > _GRAPH_GROWTH * nodes[0]:
        return (
            f"Each adds its ops to the same graph, which grew from {nodes[0]:,} to {max(nodes):,}"
            " nodes."
        )
    return _describe_remains(case)


def _describe_remains(case: Case) -> str:
    """Say that no keeper of the models was found, and what their memory is if that is known."""
    text = "tfleak found no reference to them in your code."
    if grows_in(case, TABLES):
        return f"{text} Most of the memory is in their lookup tables."
    if case.has_tensors:
        return f"{text} Most of the memory is in tensors."
    if grows_in(case, COMPILED_FUNCTIONS):
        return f"{text} Most of the memory is in the functions that TensorFlow compiled for them."
    return text


def _fixes_for_dropped_models(
    process: Process, built: RepeatedCall, can_be_cleared: bool
) -> list[Fix]:
    """Return the fixes for models that TensorFlow keeps after the job has let go of them."""
    best: Fix = _OWN_PROCESS
    if can_be_cleared:
        best = remedies.clear_session_before(process, repeated_call_site(process, built))
    if not any(repeated.kind == "fit" for repeated in process.repeated_calls):
        return either(best, _SWAP_WEIGHTS)
    if process.api.name("optimizer.build") and not process.graph_grows:
        return either(best, _RESET_MODEL)
    return [best]


# A SavedModel that is loaded in every repetition


@rule(
    Kind.SAVED_MODELS,
    cause="A loop loads a SavedModel.",
    fix="Load it once.",
    supersedes=SIDE_EFFECTS_OF_MODELS,
)
def saved_models(case: Case) -> Explanation | None:
    loads = case.repeated("saved-model")
    if not loads or case.repeated("model"):
        return None
    here = {
        repeated.activity.id
        for repeated in case.process.repeated_calls
        if repeated.place == loads[0].place
    }
    keeper = case.process.keeper_of(here) or _find_collection(case)
    strength = link_strength(case, loads + traces_of_new_objects(case), keeper)
    if strength is None:
        return None
    return Explanation(
        strength, partial(_describe_saved_models, loads[0], keeper), group_keys=[SAME_KIND]
    )


def _find_collection(case: Case) -> Keeper | None:
    """Return a growing collection of the user's that holds part of the account."""
    for history in keepers.opaque_collections(case):
        if keepers.holds_part_of_account(case, history.keeper):
            return history.keeper
    return None


def _describe_saved_models(
    first: RepeatedCall, keeper: Keeper | None, footprint: Footprint
) -> Description:
    kept = _describe_remains(footprint.main_case)
    site = repeated_call_site(footprint.main_case.process, first)
    fixes: list[Fix] = [Hoist(site=site, what=Hoisted.SAVED_MODEL)]
    if keeper:
        kept = f"They are kept by {keepers.describe_keeper(keeper)}."
        name = keeper.reference.expression
        fixes.insert(0, Advice(f"Drop each model from `{name}` when you have finished with it."))
    return Description(
        summary="a SavedModel is loaded again and again",
        evidence=[
            f"This line has loaded {first.count:,} models, and each has left about"
            f" {size(footprint.held / first.count)} behind.",
            kept,
            *remedies.describe_useless_calls(footprint.main_case.process),
        ],
        fixes=fixes,
        call=first.call,
        kept_by=keeper.reference.expression if keeper else None,
    )


# A Keras model that is compiled again in every repetition


@rule(
    Kind.COMPILE_IN_LOOP,
    cause="A loop compiles the same Keras model again.",
    fix="Compile once.",
    supersedes=[Kind.GRADIENT_REGISTRY],
)
def compile_in_loop(case: Case) -> Explanation | None:
    compiles = case.repeated("compile")
    if not compiles or not (case.allocated_by_tensorflow or case.covers_all_lines):
        return None
    steps = [
        repeated
        for repeated in case.repeated("trace", "graph-op")
        if not repeated.traces or (repeated.is_made_anew and not repeated.traces.for_dataset)
    ]
    if not (steps and link_strength(case, [*compiles, *steps, *case.repeated(*KERAS_RUNS)])):
        return None
    return Explanation(
        Strength.SEEN, partial(_describe_recompiling, compiles[0]), group_keys=[SAME_KIND]
    )


def _describe_recompiling(first: RepeatedCall, footprint: Footprint) -> Description:
    site = repeated_call_site(footprint.main_case.process, first)
    through = "" if site.name == "compile" else f", by {callee(site)}"
    return Description(
        summary=f"{callee(site)} is called in a loop",
        evidence=[
            f"The model has been compiled {first.count:,} times{through}. Keras then builds its"
            f" step anew, and about {size(footprint.held / first.count)} stays"
            " behind each time.",
            *describe_registered_gradients(footprint.main_case),
            *remedies.describe_useless_calls(footprint.main_case.process),
        ],
        fixes=[Hoist(site=site, what=Hoisted.COMPILE, effect=Effect.POSSIBLE)],
        call=first.call,
    )


# `fit`, `evaluate` or `predict` inside a loop

_FIXES_BY_METHOD = {
    "predict": Advice(
        "For one batch, call `model(batch, training=False)` or `predict_on_batch`. For many,"
        " collect them and call `predict` once, if the weights do not change in between."
    ),
    "evaluate": Advice(
        "For one batch, call `test_on_batch`. Otherwise pass the data to `fit` as"
        " `validation_data`, which evaluates after each epoch."
    ),
    "fit": Advice(
        "Call `fit` once with `epochs=...` and do the rest in a callback, or call `train_on_batch`"
        " in your loop. That can change results: in one `fit`, schedules and callbacks do not start"
        " again, and `train_on_batch` neither shuffles nor splits its data.",
        effect=Effect.POSSIBLE,
    ),
}


@rule(
    Kind.KERAS_CALL_IN_LOOP,
    cause="Each `fit`, `evaluate` or `predict` leaves memory behind.",
    fix="Make one call, or use the `_on_batch` methods.",
)
def keras_call_in_loop(case: Case) -> Explanation | None:
    runs, line = case.repeated(*KERAS_RUNS), case.account.line
    if not runs:
        return None
    if line and case.allocated_by_tensorflow:
        for run in runs:
            if run.place == line.place:
                return Explanation(
                    Strength.OWN_CALL, partial(_describe_keras_call, run), group_keys=[SAME_KIND]
                )
    # A callback or a loader that runs within one of the calls is left to other rules.
    if case.calls_at_line(runs):
        return None
    strength = link_strength(case, runs)
    if strength is None:
        return None
    return Explanation(strength, partial(_describe_keras_call, runs[0]), group_keys=[SAME_KIND])


@rule(None, cause="A Keras `predict` outside any loop collects its results.")
def predictions(case: Case) -> Explanation | None:
    phase, line = case.shape.phase, case.account.line
    if not (phase and phase.code and phase.kind == "predict"):
        return None
    is_its_own = case.covers_all_lines or (line and line.place == place_of(phase.code.frame))
    return Explanation(Strength.PURPOSE, is_loaded=True) if is_its_own else None


def _describe_keras_call(first: RepeatedCall, footprint: Footprint) -> Description:
    case, name = footprint.main_case, first.kind
    evidence = [
        f"`{name}` has been called {first.count:,} times. Each call sets up a new input pipeline, "
        f"and has left about {size(footprint.held / first.count)} behind."
    ]
    fixes = [_FIXES_BY_METHOD[name]]
    if any(repeated.activity.name == name for repeated in case.repeated("py_function")):
        evidence.append("For a generator or a `Sequence`, each call registers Python functions.")
        shuffling = ", which must do its own shuffling" if name == "fit" else ""
        text = f"Pass one `tf.data.Dataset.from_generator` made before the loop{shuffling}."
        fixes.insert(0, Advice(text))
    return Description(
        summary=f"`{name}` is called in a loop",
        evidence=evidence + remedies.describe_useless_calls(case.process),
        fixes=fixes,
        call=first.call,
    )
