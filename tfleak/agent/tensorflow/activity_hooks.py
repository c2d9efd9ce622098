"""Hooks the calls that leak if a loop repeats them, such as tracing or building a model.

Each one is counted as an Activity. So are child processes and out-of-memory errors.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from types import FrameType, FunctionType, ModuleType
from typing import Any, Callable
from weakref import WeakKeyDictionary

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, variables
from tfleak.agent.python.imports import ImportWatcher
from tfleak.agent.sampling.probes import Probes
from tfleak.agent.tensorflow import hooks
from tfleak.agent.tensorflow.hooks import find, hooked_caller
from tfleak.agent.tensorflow.training import Place
from tfleak.recording.events.kinds import ActivityKind, KerasRunKind

# A model's constructor calls one of these once: in Keras 3, in Keras 2, and before TensorFlow 2.3.
# https://github.com/keras-team/keras/blob/v2.15.0/keras/engine/training.py
_MODEL_SET_UP = ("_initialize_tracker", "_init_batch_counters", "_base_init")
# The modules that have defined ConcreteFunction, newest first.
# https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/polymorphic_function/concrete_function.py
_CONCRETE_FUNCTION_MODULES = (
    "eager.polymorphic_function.concrete_function",
    "eager.polymorphic_function.monomorphic_function",
    "eager.function",
)
# The modules that have defined the class of a `tf.function`, newest first.
_FUNCTION_MODULES = ("eager.polymorphic_function.polymorphic_function", "eager.def_function")
# The class and method by which each module of the standard library starts a process.
_PROCESS_STARTERS = {
    "subprocess": ("Popen", "_execute_child"),
    "multiprocessing.process": ("BaseProcess", "start"),
}
_RUNS_BY_CALLBACK: dict[str, KerasRunKind] = {
    "on_train_begin": "fit",
    "on_test_begin": "evaluate",
    "on_predict_begin": "predict",
}


class ActivityHooks:
    """Installs the hooks, in its `_watch` methods, and has the listeners that they call.

    A listener passes a frame to `count`, which looks outward from it for the user's line. So
    `sys._getframe()` will do wherever the exact caller does not matter.
    """

    def __init__(self, journal: Journal, probes: Probes, take_sample: Callable[[], None]) -> None:
        self._catch_errors = journal.catch_errors
        self._probes = probes
        self._take_sample = take_sample
        self._count = probes.activities.count
        self._hooked_classes: list[type] = []
        self._queue_capacities: WeakKeyDictionary[Any, int | None] = WeakKeyDictionary()

    def attach(self) -> None:
        """Hook TensorFlow. If one group of hooks fails in some version, the others still work."""
        for attach in (
            self._watch_traces,
            self._watch_functions,
            self._watch_graphs,
            self._watch_sessions,
            self._watch_saved_models,
            self._watch_errors,
            self._watch_tapes,
            self._watch_py_functions,
            self._watch_queues_and_inserts,
            self._watch_tables,
            self._watch_gradients,
        ):
            self._catch_errors(attach)()

    def watch_keras(self, module: ModuleType) -> None:
        """Hook the `Model` and `CallbackList` of a Keras module, if it has them."""
        model = vars(module).get("Model")
        if isinstance(model, type) and model not in self._hooked_classes:
            self._hooked_classes.append(model)
            set_up = next((name for name in _MODEL_SET_UP if hasattr(model, name)), None)
            if set_up:
                listener = functools.partial(self._catch_errors(self._layer_built), model)
                hooks.before_call(model, set_up, listener)
            hooks.before_call(model, "compile", self._catch_errors(self._compiling))
        callbacks = vars(module).get("CallbackList")
        if callbacks and callbacks not in self._hooked_classes:
            self._hooked_classes.append(callbacks)
            for method, kind in _RUNS_BY_CALLBACK.items():
                listener = functools.partial(self._catch_errors(self._keras_run_began), kind)
                hooks.before_call(callbacks, method, listener)

    def watch_child_processes(self) -> None:
        """Count the processes that the job starts. This works without TensorFlow."""
        listener = self._counting_listener("process")

        def hook(module: ModuleType) -> None:
            class_name, method = _PROCESS_STARTERS[module.__name__]
            hooks.before_call(getattr(module, class_name), method, listener)

        ImportWatcher(_PROCESS_STARTERS, self._catch_errors(hook))
        for name in _PROCESS_STARTERS:
            module = sys.modules.get(name)
            if module:
                hook(module)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._catch_errors(self._forking))

    def _counting_listener(self, kind: ActivityKind) -> Callable[[Any], object]:
        """Return a listener that only counts the call, as an activity of this kind."""
        return self._catch_errors(lambda _: self._count(kind, hooked_caller()))

    def _watch_traces(self) -> None:
        classes = (find(module, "ConcreteFunction") for module in _CONCRETE_FUNCTION_MODULES)
        concrete_function = next(filter(None, classes))
        hooks.after_call(concrete_function, "__init__", self._catch_errors(self._traced))

    def _watch_functions(self) -> None:
        classes = (find(module, "Function") for module in _FUNCTION_MODULES)
        function = next(filter(None, classes))
        hooks.after_call(function, "__init__", self._catch_errors(self._function_created))

    def _watch_graphs(self) -> None:
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/framework/ops.py
        graph = find("framework.ops", "Graph")
        hooks.before_call(graph, "_create_op_helper", self._catch_errors(self._op_added), "op")
        graph_stack = find("framework.ops", "_DefaultGraphStack")
        hooks.before_call(graph_stack, "reset", self._catch_errors(self._count_clear_session))

    def _watch_sessions(self) -> None:
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/client/session.py
        session = find("client.session", "BaseSession")
        hooks.after_call(session, "__init__", self._catch_errors(self._session_opened))
        hooks.before_call(session, "close", self._catch_errors(self._probes.object_counter.remove))
        hooks.before_call(session, "partial_run_setup", self._counting_listener("partial-run"))

    def _watch_saved_models(self) -> None:
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/saved_model/load.py
        loader = find("saved_model.load", "Loader", "_Loader")
        hooks.before_call(loader, "_load_all", self._counting_listener("saved-model"))

    def _watch_errors(self) -> None:
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/framework/errors_impl.py
        error = find("framework.errors_impl", "ResourceExhaustedError")
        hooks.after_call(error, "__init__", self._catch_errors(self._resource_exhausted))

    def _watch_tapes(self) -> None:
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/backprop.py
        tape = find("eager.backprop", "GradientTape")
        self._is_eager = find("eager.context", "executing_eagerly")
        opening = self._catch_errors(self._tape_opening)
        hooks.before_call(tape, "_push_tape", opening, "self._tape is None")
        hooks.before_call(tape, "_pop_tape", self._catch_errors(self._tape_closing))

    def _watch_py_functions(self) -> None:
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/ops/script_ops.py
        registry = find("ops.script_ops", "FuncRegistry")
        hooks.before_call(
            registry, "insert", self._catch_errors(self._py_function_registered), "func"
        )

    def _watch_queues_and_inserts(self) -> None:
        """Count what goes into queues and tables, which keep tensors where no survey sees them."""
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/ops/data_flow_ops.py
        for name in ("FIFOQueue", "PaddingFIFOQueue", "RandomShuffleQueue", "PriorityQueue"):
            queue = find("ops.data_flow_ops", name)
            hooks.after_call(
                queue, "__init__", self._catch_errors(self._remember_capacity), "capacity"
            )
        queue = find("ops.data_flow_ops", "QueueBase")
        hooks.before_call(queue, "enqueue", self._catch_errors(self._enqueued))
        hooks.before_call(queue, "enqueue_many", self._counting_listener("enqueue"))
        for name in ("MutableHashTable", "DenseHashTable"):
            table = find("ops.lookup_ops", name)
            hooks.before_call(table, "insert", self._counting_listener("insert"))

    def _watch_tables(self) -> None:
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/ops/lookup_ops.py
        for name in ("InitializableLookupTableBase", "MutableHashTable", "DenseHashTable"):
            table = find("ops.lookup_ops", name)
            hooks.after_call(table, "__init__", self._catch_errors(self._count_table))

    def _watch_gradients(self) -> None:
        decorator = find("framework.ops", "RegisterGradient")
        hooks.before_call(decorator, "__call__", self._catch_errors(self._gradient_registered))

    def _forking(self) -> None:
        caller = sys._getframe(2)  # the one that forks. Frame 1 is the journal's wrapper
        # A fork by `subprocess` or `multiprocessing` has been counted already.
        if frames.owner(caller) == frames.USER:
            self._count("process", caller)

    def _resource_exhausted(self, error: Any) -> None:
        # A full disk and an exceeded quota raise this error too.
        if re.search("OOM|[Mm]emory|[Aa]llocat", str(error.message)):
            self._count("out-of-memory", hooked_caller())
            self._take_sample()

    def _session_opened(self, session: Any) -> None:
        self._count("session", hooked_caller(), session)

    def _count_table(self, table: Any) -> None:
        if not vars(table).get("_is_anonymous"):  # an anonymous table is freed with its object
            self._count("table", sys._getframe(), table)

    def _gradient_registered(self, _: Any) -> None:
        """Count a registered gradient function, for as long as the current graph exists."""
        caller = hooked_caller()
        if caller.f_code.co_name == "<module>" and frames.owner(caller) != frames.USER:
            return  # a library is being imported
        name = ""
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/ops/custom_gradient.py
        if "custom_gradient" in caller.f_code.co_filename:
            name = _public_name(variables.read(caller, "f"))
        graphs = find("framework.ops", "_default_graph_stack").stack
        current_graph = graphs[-1] if graphs else None
        if current_graph is not None and not current_graph.building_function:
            self._probes.object_counter.remove(current_graph)  # it was counted with its first op
        self._count("gradient", caller, current_graph, name=name)

    def _remember_capacity(self, queue: Any, capacity: Any) -> None:
        """Remember a new queue's capacity for its `enqueue` calls. The queue is not counted."""
        self._queue_capacities[queue] = capacity if type(capacity) is int else None

    def _enqueued(self, queue: Any) -> None:
        self._count("enqueue", hooked_caller(), capacity=self._queue_capacities.get(queue))

    def _function_created(self, function: Any) -> None:
        self._probes.deferred_calls.forget()  # it may have the address of a function that has gone
        self._probes.traces.created(function, hooked_caller())

    def _traced(self, concrete: Any) -> None:
        self._probes.traces.traced(concrete, sys._getframe())

    def _op_added(self, graph: Any, op: Any) -> None:
        # The ops from before a session first ran are the model, and there may be a great many.
        if self._probes.graph_nodes and not graph.building_function:
            self._probes.activities.count_op(op.type, hooked_caller(), graph)
            # Keras runs its graph without `Session.run`, whose hook would update this count.
            self._probes.graph_nodes = max(self._probes.graph_nodes, graph.version)

    def _count_clear_session(self, _: Any) -> None:
        """Count a reset of the default graph, but only if Keras's `clear_session` made it."""
        caller = hooked_caller()
        if any(frame.f_code.co_name == "clear_session" for frame in frames.outward(caller)):
            self._count("clear_session", caller)

    def _tape_opening(self, tape: Any, is_new: bool) -> None:
        """Note that a gradient tape begins to record, and count that as an update of variables.

        Updates tell training from loading, and an optimizer may change its variables through ops
        that no hook sees. A tape is the sign of training then.
        """
        self._probes.updates.add()
        caller = frames.nearest_users(sys._getframe())
        place = None
        if caller:
            place = (caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
        self._probes.tapes.opening(id(tape), is_new, place)
        if self._is_eager():
            replay = functools.partial(self._replay_tape_opening, is_new, place)
            self._probes.deferred_calls.defer_repeats(replay)

    def _replay_tape_opening(self, is_new: bool, place: Place | None, tape_id: int) -> None:
        self._probes.updates.add_eager()
        self._probes.tapes.opening(tape_id, is_new, place)

    def _tape_closing(self, tape: Any) -> None:
        self._probes.tapes.closing(id(tape))
        self._probes.deferred_calls.defer_repeats(self._probes.tapes.closing)

    def _py_function_registered(self, _: Any, function: Any) -> None:
        self._count("py_function", hooked_caller(), function)

    def _layer_built(self, model_class: type, layer: Any) -> None:
        """Count a new model. In Keras 3, every layer calls the hooked method."""
        if model_class not in type(layer).__mro__ or _is_keras_building(sys._getframe()):
            return
        if self._probes.object_counter.subject_of(layer) is None:
            self._count("model", _caller_of_constructor(layer, hooked_caller()), layer)

    def _compiling(self, _: Any) -> None:
        self._count("compile", sys._getframe())

    def _keras_run_began(self, kind: KerasRunKind, _: Any) -> None:
        """Count a `fit`, `evaluate` or `predict`, unless it is the validation of a `fit`."""
        for frame in frames.outward(sys._getframe()):
            if frames.is_keras_run(frame):
                if not _is_validation(frame):
                    self._count(kind, frame)
                return


def _public_name(function: Any) -> str:
    """Return the name by which the user knows a function that has a custom gradient.

    In TensorFlow, such a function is usually nested in the public one that the user called.
    """
    if type(function) is not FunctionType:
        return ""
    if frames.installed_package(function.__code__.co_filename) != frames.TENSORFLOW:
        return function.__name__
    enclosing = function.__qualname__.partition(".<locals>")[0]
    return enclosing.rpartition(".")[2]


def _is_keras_building(start: FrameType) -> bool:
    """Return whether a library's `build` is running. Sequential's builds a second, inner model."""
    for frame in frames.outward(start):
        if frames.owner(frame) == frames.USER:
            return False
        if frame.f_code.co_name == "build":
            return True
    return False


def _is_validation(run: FrameType) -> bool:
    """Return whether this frame is an `evaluate` that `fit` itself has called."""
    if run.f_code.co_name != "evaluate":
        return False
    for frame in frames.outward(run.f_back):
        if frames.owner(frame) == frames.USER:
            return False
        if frame.f_code.co_name == "fit":
            return True
    return False


def _caller_of_constructor(model: Any, start: FrameType) -> FrameType:
    """Return the first frame from `start` outward that is past the user's `__init__` of a model.

    A model of the user's own class is then placed where that is called, and not at its `super()`.
    """
    caller = start
    for frame in frames.outward(start):
        if frames.owner(frame) != frames.USER:
            continue
        if frame.f_code.co_name != "__init__" or variables.read(frame, "self") is not model:
            break
        caller = frame.f_back or caller
    return caller
