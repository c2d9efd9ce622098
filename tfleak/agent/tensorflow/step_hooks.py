"""Hooks the calls that build datasets and iterators, and those that count as steps or epochs."""

from __future__ import annotations

import functools
import sys
import weakref
from types import FrameType, ModuleType
from typing import Any, Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.python import collector, frames, threads, variables
from tfleak.agent.sampling.probes import Probes
from tfleak.agent.sampling.sampler import Sampler
from tfleak.agent.sampling.searches import Tuner
from tfleak.agent.tensorflow import configuration, hooks
from tfleak.agent.tensorflow.hooks import find, hooked_caller
from tfleak.agent.tensorflow.pipelines import Pipelines
from tfleak.recording.events.progress import KERAS_RUNS


class StepHooks:
    """Installs the hooks, and passes each call on to the sampler or to `Pipelines`."""

    def __init__(
        self, journal: Journal, pipelines: Pipelines, sampler: Sampler, probes: Probes
    ) -> None:
        self._catch_errors = journal.catch_errors
        self._pipelines = pipelines
        self._sampler = sampler
        self._probes = probes
        self._defer_repeats = probes.deferred_calls.defer_repeats
        self._iterator_counts = probes.loops.iterator_counts
        self._hooked_classes: list[type] = []
        # On JAX and PyTorch, Keras runs the user's generator on the job's own thread. What that
        # draws from a dataset is a part of Keras's step.
        self._keras_runs_generators = False

    def attach(self, name_datasets: bool) -> bool:
        """Hook TensorFlow. Return whether datasets will be given names for the ledger."""
        self._is_eager = find("eager.context", "executing_eagerly")
        for attach in (self._watch_datasets, self._watch_iterators, self._watch_runs):
            self._catch_errors(attach)()
        return name_datasets and bool(self._catch_errors(self._name_datasets)())

    def watch_keras(self, module: ModuleType) -> None:
        """Hook the `CallbackList` of a Keras module, if it has one."""
        # https://github.com/keras-team/keras/blob/v2.15.0/keras/callbacks.py
        callbacks = vars(module).get("CallbackList")
        if callbacks is None or callbacks in self._hooked_classes:
            return
        self._hooked_classes.append(callbacks)
        self._keras_runs_generators = configuration.other_keras_backend() is not None
        hooks.before_call(callbacks, "on_epoch_begin", self._catch_errors(self._keras_epoch_began))
        has_batch_hook = hasattr(callbacks, "_call_batch_hook")
        if has_batch_hook and not hasattr(callbacks, "_call_batch_end_hook"):
            # Before TensorFlow 2.2, Keras bypasses the public methods.
            listener = self._catch_errors(self._keras_batch_began_or_ended)
            hooks.before_call(callbacks, "_call_batch_hook", listener)
            return
        for mode in ("train", "test", "predict"):
            listener = self._catch_errors(self._keras_batch_ended)
            hooks.before_call(callbacks, f"on_{mode}_batch_end", listener)

    def watch_tuner(self, module: ModuleType, tuner: Tuner) -> None:
        """Hook the start of each trial, if this version of the tuner has the method."""
        cls: Any = vars(module).get(tuner.class_name)
        if hasattr(cls, tuner.trial_method) and cls not in self._hooked_classes:
            self._hooked_classes.append(cls)
            listener = functools.partial(self._catch_errors(self._trial_began), tuner)
            hooks.before_call(cls, tuner.trial_method, listener)

    def _watch_datasets(self) -> None:
        # Every dataset, whoever builds it, ends by calling this constructor.
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/data/ops/dataset_ops.py
        dataset = find("data.ops.dataset_ops", "DatasetV2")
        hooks.after_call(dataset, "__init__", self._catch_errors(self._pipelines.dataset_built))

    def _name_datasets(self) -> bool:
        """Hook the property that passes a dataset's name to its op. Return whether it exists."""
        dataset = find("data.ops.dataset_ops", "DatasetV2")
        if "_metadata" not in vars(dataset):
            return False
        hooks.after_call(dataset, "_metadata", self._catch_errors(self._name_dataset), "metadata")
        return True

    def _watch_iterators(self) -> None:
        """Hook the making of each kind of iterator, and the taking of an element from it."""
        starting = self._catch_errors(self._iterator_starting)
        element_taken = self._catch_errors(self._element_taken)
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/data/ops/iterator_ops.py
        eager = find("data.ops.iterator_ops", "OwnedIterator", "IteratorV2")
        hooks.before_call(eager, "_create_iterator", starting, "dataset")
        hooks.after_call(eager, "__next__", element_taken)
        for name in ("get_next", "get_next_as_optional"):
            if hasattr(eager, name):
                hooks.before_call(eager, name, element_taken)
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/data/ops/multi_device_iterator_ops.py
        for name in ("OwnedMultiDeviceIterator", "MultiDeviceIterator"):
            multi_device = find("data.ops.multi_device_iterator_ops", name)
            if multi_device:
                hooks.before_call(multi_device, "__init__", starting, "dataset")
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/distribute/input_lib.py
        distributed = find("distribute.input_lib", "DistributedIteratorBase", "DistributedIterator")
        if distributed:
            hooks.after_call(distributed, "__next__", element_taken)
        in_graph = find("data.ops.iterator_ops", "Iterator")
        hooks.after_call(in_graph, "__init__", self._catch_errors(self._graph_iterator_built))

    def _watch_runs(self) -> None:
        """Hook calls of a `tf.function`, assignments of variables, and `Session.run`."""
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/eager/polymorphic_function/polymorphic_function.py
        function = find("eager.polymorphic_function.polymorphic_function", "Function")
        if function is None:
            function = find("eager.def_function", "Function")
        # With `self` as a further argument, a call of another function is no repeat.
        hooks.before_call(function, "__call__", self._catch_errors(self._function_called), "self")
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/ops/resource_variable_ops.py
        variable = find("ops.resource_variable_ops", "ResourceVariable")
        for name in ("assign", "assign_add", "assign_sub"):
            hooks.before_call(variable, name, self._catch_errors(self._variable_assigned))
        # `Session.run` calls this once it has its results.
        # https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/client/session.py
        fetch_handler = find("client.session", "_FetchHandler")
        hooks.before_call(fetch_handler, "build_results", self._catch_errors(self._session_ran))

    def _name_dataset(self, dataset: Any, metadata: Any) -> None:
        name = self._pipelines.choose_name(dataset, metadata.name)
        if name:
            metadata.name = name

    def _trial_began(self, tuner: Tuner, _: Any) -> None:
        with collector.paused():
            is_in_search = self._probes.handlers.searches.trial_began(tuner)
        if is_in_search:
            self._sampler.search_trial_began()

    def _keras_epoch_began(self, _: Any) -> None:
        self._probes.updates.count += 1  # only `fit` has epochs, so the job is training
        self._sampler.epoch(None)

    def _keras_batch_ended(self, _: Any) -> None:
        self._sampler.step(None)
        self._defer_repeats(self._replay_keras_batch, may_be_step=True)

    def _replay_keras_batch(self, _: int) -> None:
        self._sampler.deferred_step(None)

    def _keras_batch_began_or_ended(self, _: Any) -> None:
        caller = hooked_caller()
        self._sampler.step((id(caller.f_code), caller.f_lasti))

    def _element_taken(self, iterator: Any) -> None:
        site = self._call_site(ignore_callbacks=self._keras_runs_generators)
        if site and self._is_eager():
            self._iterator_counts.drawn(site, id(iterator))
            self._sampler.step((site, id(iterator)))
            self._defer_repeats(functools.partial(self._replay_element, site), may_be_step=True)

    def _replay_element(self, site: Hashable, iterator_id: int) -> None:
        self._iterator_counts.drawn(site, iterator_id)
        self._sampler.deferred_step((site, iterator_id))

    def _variable_assigned(self, _: Any) -> None:
        self._probes.updates.add()
        if self._is_eager():
            self._defer_repeats(self._probes.updates.add_eager)

    def _function_called(self, _: Any, function: Any) -> None:
        if not self._is_eager():
            return
        self._probes.updates.function_called(function)
        site = self._call_site()
        if site:
            if self._probes.peaks:
                self._probes.peaks.ops.function_called(function, site)
            self._sampler.step(site)
        replay = functools.partial(self._replay_function_call, weakref.ref(function), site)
        self._defer_repeats(replay, may_be_step=bool(site))

    def _replay_function_call(self, reference: weakref.ref[Any], site: Hashable, _: int) -> None:
        function = reference()
        if function is not None:
            self._probes.updates.function_called(function)
        if site:
            self._sampler.deferred_step(site)

    def _session_ran(self, fetch_handler: Any) -> None:
        """Count a `Session.run` as an epoch if it starts an iterator, and otherwise as a step.

        One that only initializes variables is neither.
        """
        site = self._call_site()
        ops, tensors = fetch_handler.targets(), fetch_handler.fetches()
        fetched = ops or tensors
        if fetched:
            self._probes.graph_nodes = fetched[0].graph.version
        if site is None:
            return
        if any(op.type == "MakeIterator" for op in ops):
            self._sampler.epoch(site)
        elif tensors or not all(map(_initializes_variables, ops)):
            if ops:  # an op that is run for its effect is taken for a training op
                self._probes.updates.count += 1
            self._sampler.step(site)

    def _iterator_starting(self, iterator: Any, dataset: Any) -> None:
        if dataset is None:
            return  # it is made from the parts of another iterator
        self._pipelines.iterator_made(dataset, iterator, hooked_caller())
        self._iterator_counts.started(iterator, self._probes.object_counter.subject_of(iterator))
        if self._is_eager():
            self._count_epoch()

    def _graph_iterator_built(self, iterator: Any) -> None:
        caller = hooked_caller()
        dataset = variables.read(caller, "self")
        if not hasattr(type(dataset), "_variant_tensor"):
            return  # it is made from a handle or a structure
        # A graph keeps an iterator's ops, and a session its state, whatever becomes of the object.
        self._pipelines.iterator_made(dataset, iterator._iterator_resource, caller)
        if self._is_eager() or caller.f_code.co_name == "_make_one_shot_iterator":
            self._count_epoch()

    def _count_epoch(self) -> None:
        site = self._call_site(ignore_callbacks=True)
        if site:
            self._sampler.epoch(site)

    def _call_site(self, ignore_callbacks: bool = False) -> Hashable:
        """Return a key for the user's call that led to this hook, or None if it must not count.

        Calls that Keras makes do not count, since Keras reports its own steps. Nor do calls on
        TensorFlow's threads, where a pipeline's Python functions run. With `ignore_callbacks`,
        neither do the calls in the user's code that Keras runs, such as its callbacks.
        """
        is_main_thread = threads.get_ident() == threads.MAIN_THREAD
        site = outermost = owner = None
        # This runs in every step, so it uses no generator, and skips the three frames that are
        # always the agent's: this one, the listener and the journal's wrapper.
        frame: FrameType | None = sys._getframe(3)
        while frame is not None:
            code = frame.f_code
            owner = frames.owner_of_file(code.co_filename)
            if owner == frames.USER and site is None:
                site = (id(code), frame.f_lasti)
                if is_main_thread and not ignore_callbacks:
                    return site
            is_keras_run = owner == frames.KERAS and code.co_name in KERAS_RUNS
            if is_keras_run and (site is None or ignore_callbacks):
                return None
            outermost = frame
            frame = frame.f_back
        if owner == frames.TENSORFLOW and not is_main_thread:
            return None
        if site is None:  # a library's own loop, with no frame of the user's below it
            return id(outermost.f_code if outermost else None)
        return site


def _initializes_variables(op: Any) -> bool:
    return bool(op.type == "NoOp" and op.name.startswith("init"))
