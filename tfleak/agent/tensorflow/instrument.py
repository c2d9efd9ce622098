"""Where the agent attaches to TensorFlow and Keras, in every version, for pipelines and steps."""

from __future__ import annotations

import sys
from types import FrameType, ModuleType
from typing import Any, Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, threads, variables
from tfleak.agent.python.plans import KERAS_RUNS
from tfleak.agent.sampling.probes import Probes
from tfleak.agent.sampling.sampler import Sampler
from tfleak.agent.tensorflow import hooks
from tfleak.agent.tensorflow.hooks import find, hooked_caller
from tfleak.agent.tensorflow.pipelines import Pipelines


class Instruments:
    def __init__(
        self, journal: Journal, pipelines: Pipelines, sampler: Sampler, probes: Probes
    ) -> None:
        self._guard = journal.guard
        self._pipelines = pipelines
        self._sampler = sampler
        self._probes = probes
        self._draws = probes.itinerary.draws
        self._is_eager = find("eager.context", "executing_eagerly")
        self._callback_lists: list[type] = []

    def attach(self, name_datasets: bool) -> bool:
        """Returns whether datasets will be named."""
        for attach in (self._watch_datasets, self._watch_iterators, self._watch_runs):
            self._guard(attach)()
        return name_datasets and bool(self._guard(self._name_datasets)())

    def _watch_datasets(self) -> None:
        # Every dataset, whoever builds it, ends by calling this constructor.
        dataset = find("data.ops.dataset_ops", "DatasetV2")
        hooks.after_call(dataset, "__init__", self._guard(self._pipelines.dataset_built))

    def _name_datasets(self) -> bool:
        dataset_type = find("data.ops.dataset_ops", "DatasetV2")
        if "_metadata" not in vars(dataset_type):
            return False
        hooks.after_call(dataset_type, "_metadata", self._guard(self._name_dataset), "metadata")
        return True

    def _name_dataset(self, dataset: Any, metadata: Any) -> None:
        metadata.name = self._pipelines.name(dataset, metadata.name) or metadata.name

    def _watch_iterators(self) -> None:
        guard = self._guard
        owned = find("data.ops.iterator_ops", "OwnedIterator", "IteratorV2")
        hooks.before_call(owned, "_create_iterator", guard(self._iterator_starting), "dataset")
        hooks.after_call(owned, "__next__", guard(self._element_drawn))
        for name in ("get_next", "get_next_as_optional"):
            if hasattr(owned, name):
                hooks.before_call(owned, name, guard(self._element_drawn))
        for name in ("OwnedMultiDeviceIterator", "MultiDeviceIterator"):
            spread = find("data.ops.multi_device_iterator_ops", name)
            if spread:
                hooks.before_call(spread, "__init__", guard(self._iterator_starting), "dataset")
        distributed = find("distribute.input_lib", "DistributedIteratorBase", "DistributedIterator")
        if distributed:
            hooks.after_call(distributed, "__next__", guard(self._element_drawn))
        in_graph = find("data.ops.iterator_ops", "Iterator")
        hooks.after_call(in_graph, "__init__", guard(self._iterator_built))

    def _watch_runs(self) -> None:
        function = find("eager.polymorphic_function.polymorphic_function", "Function") or find(
            "eager.def_function", "Function"
        )
        hooks.before_call(function, "__call__", self._guard(self._function_called))
        variable = find("ops.resource_variable_ops", "ResourceVariable")
        for name in ("assign", "assign_add", "assign_sub"):
            hooks.before_call(variable, name, self._guard(self._probes.updates.seen))
        fetches = find("client.session", "_FetchHandler")
        hooks.before_call(fetches, "build_results", self._guard(self._session_ran))

    def watch_keras(self, module: ModuleType) -> None:
        callbacks = vars(module).get("CallbackList")
        if callbacks is None or callbacks in self._callback_lists:
            return
        self._callback_lists.append(callbacks)
        hooks.before_call(callbacks, "on_epoch_begin", self._guard(self._keras_epoch))
        if not hasattr(callbacks, "_call_batch_end_hook") and hasattr(
            callbacks, "_call_batch_hook"
        ):
            # Before TensorFlow 2.2, Keras bypasses the public methods.
            hooks.before_call(callbacks, "_call_batch_hook", self._guard(self._keras_batch_edge))
            return
        for mode in ("train", "test", "predict"):
            hooks.before_call(callbacks, f"on_{mode}_batch_end", self._guard(self._keras_batch))

    def _keras_epoch(self, _: Any) -> None:
        self._probes.updates.count += 1
        self._sampler.epoch(None)

    def _keras_batch(self, _: Any) -> None:
        self._sampler.step(None)

    def _keras_batch_edge(self, _: Any) -> None:
        caller = hooked_caller()
        self._sampler.step((id(caller.f_code), caller.f_lasti))

    def _element_drawn(self, iterator: Any) -> None:
        site = self._site()
        if site and self._is_eager():
            self._draws.drawn(site, iterator)
            self._sampler.step((site, id(iterator)))

    def _function_called(self, function: Any) -> None:
        if not self._is_eager():
            return
        self._probes.updates.function_called(function)
        site = self._site()
        if site:
            if self._probes.peaks:
                self._probes.peaks.ops.function_called(function, site)
            self._sampler.step(site)

    def _session_ran(self, fetches: Any) -> None:
        site = self._site()
        fetched = fetches.targets() or fetches.fetches()
        if fetched:
            self._probes.graph_nodes = fetched[0].graph.version
        if site is None:
            return
        if any(op.type == "MakeIterator" for op in fetches.targets()):
            self._sampler.epoch(site)
        elif fetches.fetches() or not all(map(_initializes_variables, fetches.targets())):
            self._probes.updates.count += bool(fetches.targets())
            self._sampler.step(site)

    def _iterator_starting(self, iterator: Any, dataset: Any) -> None:
        if dataset is not None:  # or else it is made from another's parts
            self._pipelines.iterator_made(dataset, iterator, hooked_caller())
            self._draws.started(iterator, self._probes.object_counter.subject_of(iterator))
            if self._is_eager():
                self._new_epoch()

    def _iterator_built(self, iterator: Any) -> None:
        caller = hooked_caller()
        dataset = variables.read(caller, "self")
        if not hasattr(type(dataset), "_variant_tensor"):
            return  # made from a handle or a structure
        # A graph keeps an iterator's ops, and a session its state, whatever becomes of the object.
        self._pipelines.iterator_made(dataset, iterator._iterator_resource, caller)
        if self._is_eager() or caller.f_code.co_name == "_make_one_shot_iterator":
            self._new_epoch()

    def _new_epoch(self) -> None:
        site = self._site(through_callbacks=True)
        if site:
            self._sampler.epoch(site)

    def _site(self, through_callbacks: bool = False) -> Hashable:
        """The user's call that led here. None within a Keras run, which counts for itself, and on
        TensorFlow's own threads, where a pipeline's Python functions run."""
        is_main = threads.get_ident() == threads.MAIN_THREAD
        site = outermost = owner = None
        frame: FrameType | None = sys._getframe(3)
        while frame is not None:
            owner = frames.owner(frame)
            if owner == frames.USER and site is None:
                site = (id(frame.f_code), frame.f_lasti)
                if is_main and not through_callbacks:
                    break
            is_in_keras = owner == frames.KERAS and frame.f_code.co_name in KERAS_RUNS
            if is_in_keras and (site is None or through_callbacks):
                return None
            outermost, frame = frame, frame.f_back
        if owner == frames.TENSORFLOW and not is_main:
            return None
        return site or id(outermost and outermost.f_code)


def _initializes_variables(op: Any) -> bool:
    return bool(op.type == "NoOp" and op.name.startswith("init"))
