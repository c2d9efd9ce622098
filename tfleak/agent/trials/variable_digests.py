"""Reads the job's variables for their digests, without changing or keeping any of them."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from tfleak.agent.tensorflow.hooks import find
from tfleak.agent.trials.value_digests import digest

# Reading a variable can copy it, and the copy must not make the peak that is being measured.
_MAX_BYTES_AT_ONCE = 32 << 20
# These hold the state of a random number generator, which every load of a model chooses afresh.
# It matters only through the numbers that it gives, and those are in the results.
_GENERATOR_NAMES = ("seed_generator_state", "StateVar")


class VariableReader:
    """Reads the variables of the session that ran last, or else those of eager code."""

    def __init__(self) -> None:
        self._created = 0
        self._eager: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._session: weakref.ref[Any] | None = None

    def variable_made(self, variable: Any) -> None:
        # Each assignment returns an `_UnreadVariable`, which is another name for its target.
        if type(variable).__name__ != "_UnreadVariable":
            self._eager[self._created] = variable
            self._created += 1

    def session_ran(self, session: Any) -> None:
        self._session = weakref.ref(session)

    def open_session(self) -> Any:
        """Return the session that ran last, or None if there is none or it is closed."""
        session = self._session() if self._session else None
        return None if session is None or session._closed else session

    def read(self) -> tuple[int, dict[str, int]]:
        """Return how many variables were ever made, and the digest of each live one by number."""
        session = self.open_session()
        if session is not None:
            variables = session.graph.get_collection("variables")
            return len(variables), _read_in_session(session, variables)
        digests = {}
        if find("eager.context", "executing_eagerly")():
            for number, variable in list(self._eager.items()):
                checksum = _read_eagerly(variable)
                if checksum is not None:
                    digests[str(number)] = checksum
        return self._created, digests


def _read_eagerly(variable: Any) -> int | None:
    """Return a variable's digest. The raw op is used so that no open gradient tape watches it."""
    if type(vars(variable).get("_handle")) is not find("framework.ops", "EagerTensor"):
        return None  # it belongs to a graph, or its constructor has failed
    is_generator = any(name in variable.name for name in _GENERATOR_NAMES)
    if is_generator or _size(variable) > _MAX_BYTES_AT_ONCE:
        return None
    read = find("ops.gen_resource_variable_ops", "read_variable_op")
    try:
        with find("framework.ops", "device")(variable._handle.device):
            return digest(read(variable._handle, variable.dtype))
    except find("framework.errors_impl", "OpError"):  # it has no value yet
        return None


def _read_in_session(session: Any, variables: list[Any]) -> dict[str, int]:
    """Fetch as many variables as fit in one run, which adds no op and does not count as a step.

    https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/client/session.py
    """
    tensors = {}
    room = _MAX_BYTES_AT_ONCE
    for number, variable in enumerate(variables):
        tensor = variable._as_graph_element()
        if _size(variable) <= room and tensor is not None and session.graph.is_fetchable(tensor.op):
            room -= _size(variable)
            tensors[str(number)] = tensor
    if not tensors:
        return {}
    try:
        values = session._do_run(None, [], list(tensors.values()), {}, None, None)
    except find("framework.errors_impl", "OpError"):  # one has no value yet
        return {}
    return {number: digest(value) or 0 for number, value in zip(tensors, values)}


def _size(variable: Any) -> int:
    elements = variable.shape.num_elements()
    return sys.maxsize if elements is None else int(elements * variable.dtype.base_dtype.size)
