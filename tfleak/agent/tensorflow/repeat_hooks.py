"""Where the agent attaches to see traces, graph ops, models, tapes, children and errors."""

from __future__ import annotations

import functools
import os
import re
import sys
from itertools import takewhile
from types import FrameType, FunctionType, ModuleType
from typing import Any, Callable
from weakref import WeakKeyDictionary

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, variables
from tfleak.agent.python.imports import ImportWatcher
from tfleak.agent.python.plans import KERAS_RUNS
from tfleak.agent.sampling.probes import Probes
from tfleak.agent.tensorflow import hooks
from tfleak.agent.tensorflow.hooks import find, hooked_caller

# A model's constructor calls one of these once: in Keras 3, in Keras 2, and before 2.3.
_MODEL_SET_UP = ("_initialize_tracker", "_init_batch_counters", "_base_init")
_STARTERS = {
    "subprocess": ("Popen", "_execute_child"),
    "multiprocessing.process": ("BaseProcess", "start"),
}
_RUNS = {"train": "fit", "test": "evaluate", "predict": "predict"}


class RepeatHooks:
    def __init__(self, journal: Journal, probes: Probes, sample: Callable[[], None]) -> None:
        self._guard = journal.guard
        self._probes = probes
        self._sample = sample
        self._count = probes.activities.count
        self._hooked: list[type] = []
        self._capacities: WeakKeyDictionary[Any, int | None] = WeakKeyDictionary()

    def attach(self) -> None:
        for attach in (
            self._watch_traces,
            self._watch_graphs,
            self._watch_sessions,
            self._watch_loads,
            self._watch_errors,
            self._watch_tapes,
            self._watch_python,
            self._watch_resources,
            self._watch_tables,
            self._watch_gradients,
        ):
            self._guard(attach)()

    def watch_keras(self, module: ModuleType) -> None:
        model, callbacks = vars(module).get("Model"), vars(module).get("CallbackList")
        if isinstance(model, type) and model not in self._hooked:
            self._hooked.append(model)
            for name in [name for name in _MODEL_SET_UP if hasattr(model, name)][:1]:
                built = functools.partial(self._guard(self._layer_built), model)
                hooks.before_call(model, name, built)
            hooks.before_call(model, "compile", self._guard(self._compiling))
        if callbacks and callbacks not in self._hooked:
            self._hooked.append(callbacks)
            for mode, kind in _RUNS.items():
                began = functools.partial(self._guard(self._keras_run), kind)
                hooks.before_call(callbacks, f"on_{mode}_begin", began)

    def _watch_traces(self) -> None:
        concrete = find("eager.polymorphic_function.concrete_function", "ConcreteFunction")
        concrete = concrete or find(
            "eager.polymorphic_function.monomorphic_function", "ConcreteFunction"
        )
        concrete = concrete or find("eager.function", "ConcreteFunction")
        hooks.after_call(concrete, "__init__", self._guard(self._traced))

    def _watch_graphs(self) -> None:
        graph, stack = (find("framework.ops", name) for name in ("Graph", "_DefaultGraphStack"))
        hooks.before_call(graph, "_create_op_helper", self._guard(self._op_added), "op")
        hooks.before_call(stack, "reset", self._guard(self._graph_reset))

    def _watch_sessions(self) -> None:
        session = find("client.session", "BaseSession")
        hooks.after_call(session, "__init__", self._guard(self._session_opened))
        hooks.before_call(session, "close", self._guard(self._probes.object_counter.remove))
        hooks.before_call(session, "partial_run_setup", self._counting("partial-run"))

    def _watch_loads(self) -> None:
        loader = find("saved_model.load", "Loader", "_Loader")
        hooks.before_call(loader, "_load_all", self._counting("saved-model"))

    def _watch_errors(self) -> None:
        error = find("framework.errors_impl", "ResourceExhaustedError")
        hooks.after_call(error, "__init__", self._guard(self._resource_exhausted))

    def watch_children(self) -> None:
        """It needs no TensorFlow."""
        started = self._counting("process")

        def hook(module: ModuleType) -> None:
            owner, method = _STARTERS[module.__name__]
            hooks.before_call(getattr(module, owner), method, started)

        ImportWatcher(_STARTERS, self._guard(hook))
        for module in filter(None, map(sys.modules.get, _STARTERS)):
            hook(module)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._guard(self._forking))

    def _forking(self) -> None:
        if frames.owner(sys._getframe(2)) == frames.USER:  # the others are counted already
            self._count("process", sys._getframe(2))

    def _resource_exhausted(self, error: Any) -> None:
        # A full disk and a quota raise it too.
        if re.search("OOM|[Mm]emory|[Aa]llocat", str(error.message)):
            self._count("out-of-memory", hooked_caller())
            self._sample()

    def _counting(self, kind: str) -> Callable[[Any], object]:
        return self._guard(lambda _: self._count(kind, hooked_caller()))

    def _session_opened(self, session: Any) -> None:
        self._count("session", hooked_caller(), session)

    def _watch_tapes(self) -> None:
        tape = find("eager.backprop", "GradientTape")
        hooks.before_call(tape, "_push_tape", self._guard(self._tape_opening))
        hooks.before_call(tape, "_pop_tape", self._probes.tapes.closing)

    def _watch_python(self) -> None:
        registry = find("ops.script_ops", "FuncRegistry")
        hooks.before_call(registry, "insert", self._guard(self._py_function_registered), "func")

    def _watch_resources(self) -> None:
        """They keep tensors where no survey can see them."""
        for name in ("FIFOQueue", "PaddingFIFOQueue", "RandomShuffleQueue", "PriorityQueue"):
            made = self._guard(self._queue_made)
            hooks.after_call(find("ops.data_flow_ops", name), "__init__", made, "capacity")
        queue = find("ops.data_flow_ops", "QueueBase")
        hooks.before_call(queue, "enqueue", self._guard(self._enqueued))
        hooks.before_call(queue, "enqueue_many", self._counting("enqueue"))
        for name in ("MutableHashTable", "DenseHashTable"):
            hooks.before_call(find("ops.lookup_ops", name), "insert", self._counting("insert"))

    def _watch_tables(self) -> None:
        for name in ("InitializableLookupTableBase", "MutableHashTable", "DenseHashTable"):
            hooks.after_call(
                find("ops.lookup_ops", name), "__init__", self._guard(self._table_made)
            )

    def _table_made(self, table: Any) -> None:
        if not vars(table).get("_is_anonymous"):
            self._count("table", sys._getframe(), table)

    def _watch_gradients(self) -> None:
        registered = self._guard(self._gradient_registered)
        hooks.before_call(find("framework.ops", "RegisterGradient"), "__call__", registered)

    def _gradient_registered(self, _: Any) -> None:
        caller, name = hooked_caller(), ""
        if caller.f_code.co_name == "<module>" and frames.owner(caller) != frames.USER:
            return
        if "custom_gradient" in caller.f_code.co_filename:
            name = _public_name(variables.read(caller, "f"))
        graphs = find("framework.ops", "_default_graph_stack").stack
        self._count("gradient", caller, graphs[-1] if graphs else None, name=name)

    def _queue_made(self, queue: Any, capacity: Any) -> None:
        self._capacities[queue] = capacity if type(capacity) is int else None

    def _enqueued(self, queue: Any) -> None:
        self._count("enqueue", hooked_caller(), capacity=self._capacities.get(queue))

    def _traced(self, concrete: Any) -> None:
        self._probes.traces.traced(concrete, sys._getframe())

    def _op_added(self, graph: Any, op: Any) -> None:
        # Those from before a session first ran are the model, and there may be a great many.
        if self._probes.graph_nodes and not graph.building_function:
            self._probes.activities.count_op(op.type, hooked_caller())
            # Keras runs its graph without Session.run, which would say so.
            self._probes.graph_nodes = max(self._probes.graph_nodes, graph.version)

    def _graph_reset(self, _: Any) -> None:
        caller = hooked_caller()
        if any(frame.f_code.co_name == "clear_session" for frame in frames.outward(caller)):
            self._count("clear_session", caller)

    def _tape_opening(self, tape: Any) -> None:
        self._probes.updates.seen()
        self._probes.tapes.opening(tape, sys._getframe(1))

    def _py_function_registered(self, _: Any, function: Any) -> None:
        self._count("py_function", hooked_caller(), function)

    def _layer_built(self, model_type: type, model: Any) -> None:
        if model_type not in type(model).__mro__:
            return
        inside = takewhile(
            lambda f: frames.owner(f) != frames.USER, frames.outward(sys._getframe())
        )
        # A Sequential builds a second model within itself.
        is_part = any(frame.f_code.co_name == "build" for frame in inside)
        if not is_part and self._probes.object_counter.subject_of(model) is None:
            self._count("model", _outside_constructor(model, hooked_caller()), model)

    def _compiling(self, _: Any) -> None:
        self._count("compile", sys._getframe())

    def _keras_run(self, kind: str, _: Any) -> None:
        stack = frames.outward(sys._getframe())
        runs = (
            f for f in stack if frames.owner(f) == frames.KERAS and f.f_code.co_name in KERAS_RUNS
        )
        run = next(runs, None)
        if run and not _is_validation(run):
            self._count(kind, run)


def _public_name(function: Any) -> str:
    """A library's is a function within the one that the user knows."""
    if type(function) is not FunctionType:
        return ""
    if frames.is_users(function.__code__.co_filename):
        return function.__name__
    return function.__qualname__.partition(".<locals>")[0].rpartition(".")[2]


def _is_validation(run: FrameType) -> bool:
    for frame in frames.outward(run.f_back):
        if frames.owner(frame) == frames.USER:
            return False
        if frame.f_code.co_name == "fit" and run.f_code.co_name == "evaluate":
            return True
    return False


def _outside_constructor(model: Any, start: FrameType) -> FrameType:
    """A model of the user's own class is built where that is called, and not at its `super()`."""
    for frame in frames.outward(start):
        if frames.owner(frame) == frames.USER:
            if frame.f_code.co_name != "__init__" or variables.read(frame, "self") is not model:
                break
            start = frame.f_back or start
    return start
