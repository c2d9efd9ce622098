"""Describes the datasets that were built before a block began."""

from __future__ import annotations

import gc
import re
import sys
from dataclasses import replace
from typing import Any, Iterator, NamedTuple

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, gil, source, threads
from tfleak.agent.sampling.accounts import Accounts
from tfleak.agent.sampling.activities import ObjectCounter
from tfleak.agent.tensorflow import births, datasets, hooks
from tfleak.agent.tensorflow.pipelines import Pipelines, _Known
from tfleak.recording.events import Call, Frame, Stage, UserText

_METHODS = {
    "TensorSlice": "from_tensor_slices",
    "Tensor": "from_tensors",
    "Options": "with_options",
    "TFRecord": "TFRecordDataset",
    "TextLine": "TextLineDataset",
}
_MOST_ADOPTED, _MOST_FRAMES, _LONGEST_CHAIN = 1000, 4, 8


class _Statement(NamedTuple):
    file: str
    calls: list[tuple[str, int]]  # names and lines, in the order in which they run


class AdoptingPipelines(Pipelines):
    def __init__(self, journal: Journal, object_counter: ObjectCounter, accounts: Accounts) -> None:
        super().__init__(journal, object_counter, accounts)
        self._adopted = 0
        self._by_name: dict[bytes, int] = {}
        self._chain: _Statement | None = None  # what precedes the call that is being adopted

    def adopt_named(self) -> None:
        """Before any of them runs, so that the ledger knows them."""
        for dataset, birth in list(births.known.items()):
            if birth.name:
                self._node_of(dataset)

    def adopt_the_rest(self) -> None:
        """Python never sees the dataset behind an older iterator, or inside a tf.function."""
        # Other threads must wait, or a tuple that one is building could not be resized.
        with gil.pause_other_threads(for_long=True):
            iterators = _instances(hooks.find("data.ops.iterator_ops", "OwnedIterator"))
            found = _instances(hooks.find("data.ops.dataset_ops", "DatasetV2"))
        found = [dataset for dataset in found if "_variant_tensor_attr" in vars(dataset)]
        inputs = {id(feeder) for dataset in found for feeder in dataset._inputs()}
        # The likeliest first: of two pipelines that are alike, the first is taken.
        for dataset in (
            *(vars(iterator).get("_dataset") for iterator in reversed(iterators)),
            *(dataset for dataset in reversed(found) if id(dataset) not in inputs),
        ):
            if dataset is not None:
                self._node_of(dataset)

    def _node_of(self, dataset: Any) -> int | None:
        with self._lock:
            return super()._node_of(dataset) or self._adopt(dataset)

    def _adopt(self, dataset: Any) -> int | None:
        while type(dataset).__name__ == "DatasetV1Adapter":
            dataset = dataset._dataset
        op, variant = datasets.op_of(dataset), dataset._variant_tensor
        if op == "Variant" or not datasets.is_eager(variant) or self._adopted >= _MOST_ADOPTED:
            return None
        birth = births.known.get(dataset)
        name = birth and birth.name
        id = self._by_name.get(name) if name else None
        if id is None:
            id = self._define(dataset, op, birth)
        self._object_counter.add(variant, id)
        return id

    def _define(self, dataset: Any, op: str, birth: births.Birth | None) -> int:
        chain = self._chain
        model = birth.stage if birth else Stage(0, self._find_call(dataset))
        stage = replace(model, id=self._journal.new_id())
        known = _Known(self._journal.new_id(), stage)
        if birth and birth.name:
            known.named = self._accounts.open(known.id, stage.id, birth.name)
            self._by_name[birth.name] = known.id
        node = self._describe(dataset, op, known, sys._getframe())
        self._chain = chain
        node.outer = node.size_argument = None
        node.data_origin = node.data_origin and "tensor"  # the block made no copy of it
        node.adopted = "known" if birth else "sought"
        self._adopted += 1
        self._journal.define(stage)
        self._journal.define(node)
        return node.id

    def _find_call(self, dataset: Any) -> Call:
        """The one statement in the running files that can have built it, or else this line."""
        name, *before = _methods_behind(dataset)
        running = _running_lines()
        if self._chain and name in dict(self._chain.calls):
            found = [self._chain]
        else:
            files = dict.fromkeys(frame.file for frame in running)
            found = [_Statement(f, c) for f in files for c in source.statements_calling(name, f)]
        for earlier in before:
            found = [each for each in found if earlier in dict(each.calls)] or found
        if len(found) != 1:
            return Call(running, UserText(name))
        file, calls = found[0]
        position = max(at for at, (called, _) in enumerate(calls) if called == name)
        self._chain = _Statement(file, calls[:position])
        return Call([frames.describe(file, calls[position][1], "")], UserText(name))


def _instances(cls: type) -> list[Any]:
    # Not isinstance, which would run the hooks of an abstract class and of each object.
    return [thing for thing in gc.get_objects() if type.__subclasscheck__(cls, type(thing))]


def _running_lines() -> list[Frame]:
    """Of the main thread, if this one runs none of the user's code."""
    with gil.pause_other_threads():
        return _lines_of(threads.get_ident()) or _lines_of(threads.MAIN_THREAD)


def _lines_of(thread: int) -> list[Frame]:
    stack = frames.outward(frames.innermost_of(thread))
    own = [frame for frame in stack if frames.true_owner(frame) == frames.USER]
    return [frames.describe(*frames.origin(frame)) for frame in own[:_MOST_FRAMES]]


def _methods_behind(dataset: Any) -> Iterator[str]:
    """The one that builds such a dataset, then those of what feeds it."""
    for _ in range(_LONGEST_CHAIN):
        op = datasets.op_of(dataset)
        words = re.sub("(?<=[a-z])(?=[A-Z])", "_", re.sub("^Parallel", "", op))
        yield _METHODS.get(op) or words.lower()
        if not dataset._inputs():
            return
        dataset = dataset._inputs()[0]
