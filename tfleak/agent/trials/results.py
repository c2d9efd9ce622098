"""Records digests of the batches that a job draws, the results of its steps, and its variables.

A digest covers values alone. Names, lines and feeds are left out, because a correct patch may
change them. The methods are wrapped, since the agent's usual hooks do not see a return value.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
from types import ModuleType
from typing import Any, Callable, Iterable

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, threads
from tfleak.agent.python.imports import ImportWatcher
from tfleak.agent.sampling import pausing
from tfleak.agent.tensorflow.hooks import find
from tfleak.agent.trials.value_digests import digest, leaves
from tfleak.agent.trials.variable_digests import VariableReader
from tfleak.recording import digests, system_calls
from tfleak.recording.events.progress import KERAS_RUNS
from tfleak.recording.private_files import OwnFile
from tfleak.recording.writer import now

# What TensorFlow and Keras compute inside these is no result of the job's, and is computed less
# often once a patch has hoisted the call.
_LOADING = ("load", "load_partial", "load_model", "load_weights")
# Variables are read at this position and at each doubling of it, so that two runs have a snapshot
# in common even if they stop at different points, or have freed their variables by the end.
_FIRST_SNAPSHOT = 4


class ResultRecorder:
    """Writes the records of `tfleak.recording.digests` for this process."""

    def __init__(self, journal: Journal, recording: str, keras_modules: Iterable[str]) -> None:
        self._journal = journal
        self._recording = recording
        self._variables = VariableReader()
        self._wrapped: set[tuple[type, str]] = set()
        self._forget_parent()
        ImportWatcher(("tensorflow", *keras_modules), self._guarded(self._module_imported))
        pausing.listeners.append(self._guarded(self._pausing))
        atexit.register(self._guarded(self._take_snapshot), "exit")
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_parent)

    def _forget_parent(self) -> None:
        self._file: OwnFile | None = None
        self._main_thread = threads.get_ident()
        self._busy_threads: set[int] = set()  # those inside a call whose result is recorded
        self._position = 0
        self._next_snapshot = _FIRST_SNAPSHOT
        # TensorFlow's threads do not survive a fork, so a child that ran an op could hang.
        self._reads_variables = "tensorflow" not in sys.modules

    def _guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        """Wrap a function so that its errors are recorded, and never reach the job."""

        def record_results(*arguments: Any) -> None:
            try:
                function(*arguments)
            except Exception as error:
                self._write(digests.FAILURE, type(error).__name__)
                raise

        return self._journal.catch_errors(record_results)

    def _module_imported(self, module: ModuleType) -> None:
        if module.__name__ == "tensorflow":
            self._wrap_tensorflow()
        elif "CallbackList" in vars(module):
            self._wrap_keras(module.CallbackList)

    def _wrap_tensorflow(self) -> None:
        """Wrap the methods that `tfleak.agent.tensorflow.step_hooks` hooks and links to."""
        for iterator in (
            find("data.ops.iterator_ops", "OwnedIterator", "IteratorV2"),
            find("distribute.input_lib", "DistributedIteratorBase", "DistributedIterator"),
        ):
            for name in ("__next__", "next", "get_next"):
                self._record_result_of(iterator, name, self._batch_drawn)
        for function in (
            find("eager.polymorphic_function.polymorphic_function", "Function"),
            find("eager.polymorphic_function.concrete_function", "ConcreteFunction"),
            find("eager.def_function", "Function"),
            find("eager.function", "ConcreteFunction"),
        ):
            self._record_result_of(function, "__call__", self._function_returned)
        session = find("client.session", "BaseSession")
        self._record_result_of(session, "run", self._session_ran)
        self._call_before(session, "close", self._session_closing)
        variable = find("ops.resource_variable_ops", "BaseResourceVariable")
        self._call_before(variable, "__init__", self._variable_made)

    def _wrap_keras(self, callbacks: type) -> None:
        """Wrap the methods that get the logs of each batch, which is all that `fit` shows of it."""
        if hasattr(callbacks, "_call_batch_hook") and not hasattr(
            callbacks, "_call_batch_end_hook"
        ):
            self._call_before(callbacks, "_call_batch_hook", self._old_keras_batch_hook)
        else:
            for mode in ("train", "test", "predict"):
                self._call_before(callbacks, f"on_{mode}_batch_end", self._keras_batch_ended)
        self._call_before(callbacks, "on_train_end", lambda *_: self._take_snapshot("fit"))

    def _call_before(self, cls: type, name: str, listener: Callable[..., None]) -> None:
        """Call `listener(args, kwargs)` as a method begins."""
        method = getattr(cls, name)
        guarded = self._guarded(listener)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            guarded(args, kwargs)
            return method(*args, **kwargs)

        self._replace(cls, name, wrapper)

    def _record_result_of(self, cls: Any, name: str, listener: Callable[..., None]) -> None:
        """Call `listener(result, args)` after each top-level call of a method, if it exists."""
        if cls is None or name not in vars(cls):
            return
        method = getattr(cls, name)
        guarded = self._guarded(listener)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            thread = threads.get_ident()
            if thread in self._busy_threads:
                return method(*args, **kwargs)
            self._busy_threads.add(thread)
            try:
                result = method(*args, **kwargs)
            finally:
                self._busy_threads.discard(thread)
            guarded(result, args)
            return result

        self._replace(cls, name, wrapper)

    def _replace(self, cls: type, name: str, wrapper: Any) -> None:
        if (cls, name) not in self._wrapped:  # several modules can export one class
            self._wrapped.add((cls, name))
            functools.update_wrapper(wrapper, getattr(cls, name))
            wrapper.autograph_info__ = None  # AutoGraph skips it
            setattr(cls, name, wrapper)

    def _batch_drawn(self, batch: Any, _: Any) -> None:
        if self._is_jobs_own_call():
            self._record(digests.BATCH, batch)

    def _function_returned(self, result: Any, _: Any) -> None:
        if self._is_jobs_own_call(in_keras_run=False):
            self._record(digests.STEP_RESULT, result)

    def _session_ran(self, result: Any, args: tuple[Any, ...]) -> None:
        if not self._is_jobs_own_call():
            return
        self._variables.session_ran(args[0])
        ops = [getattr(fetch, "op", None) for fetch in leaves(args[1:2])]
        is_batch = bool(ops) and all(op and op.type == "IteratorGetNext" for op in ops)
        self._record(digests.BATCH if is_batch else digests.STEP_RESULT, result)

    def _session_closing(self, args: tuple[Any, ...], _: Any) -> None:
        if args[0] is self._variables.open_session():
            self._take_snapshot("close")

    def _variable_made(self, args: tuple[Any, ...], _: Any) -> None:
        self._variables.variable_made(args[0])

    def _keras_batch_ended(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_jobs_own_call():  # the arguments are (self, batch, logs)
            self._record(digests.STEP_RESULT, kwargs.get("logs", args[2:]))

    def _old_keras_batch_hook(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Record a batch's logs before TensorFlow 2.2, where those of `predict` have no outputs."""
        _, mode, moment = args[:3]
        if moment == "end" and mode != "predict" and self._is_jobs_own_call():
            self._record(digests.STEP_RESULT, kwargs.get("logs", args[4:]))

    def _is_jobs_own_call(self, in_keras_run: bool = True) -> bool:
        """Return whether the running call's result is one that a correct patch leaves as it is.

        That is not so in a pipeline's Python functions, which run ahead and are saved by a cache.
        Unless `in_keras_run` is set, a call by Keras's own loop is refused too, as it has logs.
        """
        if threads.get_ident() in self._busy_threads:
            return False
        owner = None
        has_seen_user = False
        for frame in frames.outward(sys._getframe()):
            owner = frames.owner(frame)
            name = frame.f_code.co_name
            if owner == frames.USER:
                has_seen_user = True
            elif owner in (frames.TENSORFLOW, frames.KERAS) and name in _LOADING:
                return False
            is_keras_run = owner == frames.KERAS and name in KERAS_RUNS
            if is_keras_run and not (in_keras_run or has_seen_user):
                return False
        return owner != frames.TENSORFLOW or self._is_main_thread()

    def _is_main_thread(self) -> bool:
        return threads.get_ident() == self._main_thread

    def _record(self, kind: str, value: Any) -> None:
        checksum = digest(value)
        if checksum is None:
            return
        self._write(kind, checksum)
        if self._is_main_thread():
            self._position += 1
            if self._position == self._next_snapshot:
                self._next_snapshot *= 2
                self._take_snapshot("step")

    def _pausing(self, at_step_limit: bool) -> None:
        if at_step_limit:  # any other pause comes at a moment that no second run would share
            self._take_snapshot("limit")
        self._write(digests.PAUSE, os.stat(digests.stdout_path(self._recording)).st_size)

    def _take_snapshot(self, occasion: str) -> None:
        if not (self._reads_variables and self._is_main_thread() and "tensorflow" in sys.modules):
            return
        created, found = self._variables.read()
        if found:
            snapshot = digests.Snapshot(self._position, occasion, created, found)
            self._write(digests.VARIABLES, snapshot)

    def _write(self, kind: str, value: Any) -> None:
        """Write a record at once, since a job that is stopped flushes no buffer."""
        if self._file is None:
            path = digests.new_path(self._recording, now(), os.getpid())
            self._file = OwnFile(path, os.O_CREAT | os.O_APPEND)
        record = digests.Record(kind, self._is_main_thread(), value)
        system_calls.write(self._file.descriptor(), digests.encode(record))
