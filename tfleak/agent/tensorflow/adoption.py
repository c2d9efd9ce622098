"""Describes the datasets that were built before a `watch()` block began, or before an attach.

No hook saw such a dataset being built. To adopt it is to write its Stage and Node afterwards.
"""

from __future__ import annotations

import gc
import re
import sys
from dataclasses import replace
from typing import Any, Iterator

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, gil, threads
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.activities import ObjectCounter
from tfleak.agent.tensorflow import dataset_origins, datasets, hooks
from tfleak.agent.tensorflow.dataset_origins import DatasetOrigin
from tfleak.agent.tensorflow.pipelines import NodeState, Pipelines
from tfleak.recording.events import Call, Frame, Stage, UserText
from tfleak.recording.events.raw import AdoptedStage

# What the user calls to build each op, where that is not just its name in snake case.
_METHODS = {
    "TensorSlice": "from_tensor_slices",
    "Tensor": "from_tensors",
    "Options": "with_options",
    "TFRecord": "TFRecordDataset",
    "TextLine": "TextLineDataset",
}
_MAX_ADOPTED = 1000
_MAX_FRAMES = 4
_LONGEST_CHAIN = 8


class AdoptingPipelines(Pipelines):
    """Pipelines that also describes a dataset which it did not see being built."""

    def __init__(self, journal: Journal, object_counter: ObjectCounter, accounts: Accounts) -> None:
        super().__init__(journal, object_counter, accounts)
        self._adopted_count = 0
        self._nodes_by_name: dict[bytes, int] = {}
        # This is the id of the unplaced stage whose inputs are being adopted.
        self._downstream_stage: int | None = None

    def adopt_named(self) -> None:
        """Adopt the datasets that already have names, so that the ledger knows them as they run."""
        for dataset, origin in list(dataset_origins.by_dataset.items()):
            if origin.name:
                self._get_or_adopt_node(dataset)

    def adopt_the_rest(self) -> None:
        """Search the heap for datasets, and adopt them.

        No hook sees the dataset behind an older iterator, or one that a `tf.function` reads.
        """
        # Other threads must wait, or a tuple that one is building could not be resized.
        with gil.pause_other_threads(for_long=True):
            iterators = _instances_of(hooks.find("data.ops.iterator_ops", "OwnedIterator"))
            live = _instances_of(hooks.find("data.ops.dataset_ops", "DatasetV2"))
        built = [dataset for dataset in live if "_variant_tensor_attr" in vars(dataset)]
        input_ids: set[int] = set()
        for dataset in built:
            input_ids.update(map(id, dataset._inputs()))
        # When two pipelines look the same, the one adopted first is taken to be the one that runs.
        # So datasets with an iterator come first, and newer ones before older ones.
        candidates = [vars(iterator).get("_dataset") for iterator in reversed(iterators)]
        candidates += [dataset for dataset in reversed(built) if id(dataset) not in input_ids]
        for dataset in candidates:
            if dataset is not None:
                self._get_or_adopt_node(dataset)

    def _get_or_adopt_node(self, dataset: Any) -> int | None:
        with self._lock:
            return super()._get_or_adopt_node(dataset) or self._adopt(dataset)

    def _adopt(self, dataset: Any) -> int | None:
        """Give an older dataset a Node and return its id, or None if it cannot have one."""
        while type(dataset).__name__ == "DatasetV1Adapter":
            dataset = dataset._dataset
        op, tensor = datasets.op_of(dataset), dataset._variant_tensor
        if op == "Variant" or not datasets.is_eager(tensor):
            return None
        if self._adopted_count >= _MAX_ADOPTED:
            return None
        origin = dataset_origins.by_dataset.get(dataset)
        if origin and origin.name and origin.name in self._nodes_by_name:
            node_id = self._nodes_by_name[origin.name]
        else:
            node_id = self._define(dataset, op, origin)
        self._object_counter.add(tensor, node_id)
        return node_id

    def _define(self, dataset: Any, op: str, origin: DatasetOrigin | None) -> int:
        """Write the Stage and Node of an older dataset and its inputs. Return the Node's id."""
        downstream_stage = self._downstream_stage
        if origin:
            stage = replace(origin.stage, id=self._journal.new_id())
        else:
            stage = self._define_unplaced_stage(dataset)
            self._downstream_stage = stage.id
        state = NodeState(self._journal.new_id(), stage)
        if origin and origin.name:
            state.is_named = self._accounts.open(state.id, stage.id, origin.name)
            self._nodes_by_name[origin.name] = state.id
        node = self._describe(dataset, op, state, sys._getframe())  # this adopts the inputs
        self._downstream_stage = downstream_stage
        node.outer = None
        node.size_argument = None
        if node.data_origin:
            # The data was a tensor before the watch began, so the watched code did not copy it.
            node.data_origin = "tensor"
        node.adopted = "known" if origin else "sought"
        self._adopted_count += 1
        self._journal.define(stage)
        self._write_variant(dataset, node, state)
        return node.id

    def _define_unplaced_stage(self, dataset: Any) -> Stage:
        """Return a Stage at the lines that are running, and record how to find its real line."""
        methods = list(_methods_behind(dataset))
        stage = Stage(self._journal.new_id(), Call(_running_lines(), UserText(methods[0])))
        self._journal.define(AdoptedStage(stage.id, methods, self._downstream_stage))
        return stage


def _instances_of(cls: type) -> list[Any]:
    # `isinstance` would run the hooks of an abstract class, and those of each object.
    return [found for found in gc.get_objects() if type.__subclasscheck__(cls, type(found))]


def _running_lines() -> list[Frame]:
    """Return the user's frames on this thread or, if it has none, on the main thread."""
    with gil.pause_other_threads():
        return _users_frames(threads.get_ident()) or _users_frames(threads.MAIN_THREAD)


def _users_frames(thread: int) -> list[Frame]:
    stack = frames.outward(frames.innermost_of(thread))
    users = [frame for frame in stack if frames.original_owner(frame) == frames.USER]
    return [frames.describe(*frames.origin(frame)) for frame in users[:_MAX_FRAMES]]


def _methods_behind(dataset: Any) -> Iterator[str]:
    """Yield the name of the method that builds such a dataset, and then those of its inputs."""
    for _ in range(_LONGEST_CHAIN):
        op = datasets.op_of(dataset)
        snake_case = re.sub("(?<=[a-z])(?=[A-Z])", "_", re.sub("^Parallel", "", op)).lower()
        yield _METHODS.get(op, snake_case)
        if not dataset._inputs():
            return
        dataset = dataset._inputs()[0]
