"""Pauses the job between two steps when the supervisor is about to stop it."""

from __future__ import annotations

import ctypes
import os
import sys
from types import FrameType
from typing import Any, Callable

from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, threads
from tfleak.agent.python.code_loops import CodeLoop, loops_at
from tfleak.recording import pause_requests, system_calls
from tfleak.recording.pause_requests import PauseRequest
from tfleak.recording.private_files import OwnFile
from tfleak.recording.writer import now

_SECONDS_BETWEEN_POLLS = 0.01
_POLLS_WITHOUT_RENEWAL = 300  # the supervisor is then taken for dead, and the job goes on
# A loop that has only just begun may be the one that saves the results, a file in each iteration.
_AGE_OF_A_MAIN_LOOP = 2.0
_STEPS_PER_REQUEST = 2  # a job that makes more does other work, and only serves on the side

# Each is called as the job pauses, and is told whether that is at its step limit.
listeners: list[Callable[[bool], None]] = []


class Pauser:
    """Answers the supervisor's request for a pause (see `tfleak.recording.pause_requests`).

    A job that makes steps is paused by the hook that counts them, which tests `is_requested`. A
    plain Python loop calls no hook, so it is traced, but only until its next iteration begins.
    """

    def __init__(
        self, journal: Journal, take_sample: Callable[[], None], write_status: Callable[[], None]
    ) -> None:
        self.is_requested = False
        self._journal = journal
        self._take_sample = take_sample
        self._write_status = write_status
        self._request_file: OwnFile | None = None

        self._phase: int | None = None
        self._phase_began = 0.0
        self._steps_before_phase = 0
        self._has_seen_a_loop = False

        self._breakpoints: list[_LoopBreakpoint] = []  # a pending call does not keep its argument
        # The values of `Request.in_any_loop` that have had a breakpoint since the last pause.
        self._breakpoint_kinds: set[bool] = set()

    def saw_phase(self, phase: int | None, steps: int) -> None:
        """Note which of its outermost loops the job was in at a sample."""
        if phase != self._phase:
            self._phase = phase
            self._phase_began = now()
            self._steps_before_phase = steps
        if phase is not None:
            self._has_seen_a_loop = True

    def poll(self, steps: int, requests_served: int) -> None:
        """Look for a request, and prepare to pause if there is one. The timer calls this."""
        status = self._journal.status
        request = self._read_request()
        if request is None or request.is_withdrawn or status.is_paused:
            return
        # A server's steps are inside its requests, and it finishes those itself after SIGTERM.
        steps_in_requests = requests_served > 0 and requests_served * _STEPS_PER_REQUEST >= steps
        has_somewhere_to_pause = steps > 0 or self._has_seen_a_loop
        status.needs_no_pause = steps_in_requests or not has_somewhere_to_pause
        self._write_status()
        if status.needs_no_pause:
            return
        self.is_requested = True
        if self._phase is not None and (request.in_any_loop or self._is_in_main_loop(steps)):
            self._set_breakpoint(request.in_any_loop)

    def pause(self, at_step_limit: bool = False) -> None:
        """Keep the calling thread waiting until the supervisor releases it or falls silent."""
        status = self._journal.status
        self._take_sample()
        for listener in listeners:
            listener(at_step_limit)
        if at_step_limit:
            status.at_step_limit = True
        status.is_paused = True
        try:
            self._write_status()
            self._wait_for_release()
        finally:  # the job's signal handlers run during the wait, and may raise
            self.is_requested = False
            status.is_paused = False
            self._breakpoint_kinds.clear()
            self._write_status()

    def close(self) -> None:
        if self._request_file:
            self._request_file.close()

    def _is_in_main_loop(self, steps: int) -> bool:
        """Return whether the current outermost loop seems to be the one that does the work."""
        if steps and steps == self._steps_before_phase:
            return False  # the job's steps were made in another loop
        is_old_enough = now() - self._phase_began >= _AGE_OF_A_MAIN_LOOP
        return is_old_enough or self._journal.status.at_step_limit

    def _set_breakpoint(self, in_any_loop: bool) -> None:
        if in_any_loop not in self._breakpoint_kinds:
            self._breakpoint_kinds.add(in_any_loop)
            self._breakpoints.append(_LoopBreakpoint(self._journal, self.pause, in_any_loop))
            self._breakpoints[-1].set_on_main_thread()

    def _wait_for_release(self) -> None:
        """Sleep until the request is withdrawn, or is no longer being renewed."""
        # Polls are counted, and not seconds, since Ctrl-Z suspends the supervisor too.
        last_request = None
        polls_without_renewal = 0
        while polls_without_renewal < _POLLS_WITHOUT_RENEWAL:
            request = self._read_request()
            if request is not None and request.is_withdrawn:
                return
            if request == last_request:
                polls_without_renewal += 1
            else:
                polls_without_renewal = 0
            last_request = request
            threads.sleep(_SECONDS_BETWEEN_POLLS)

    def _read_request(self) -> PauseRequest | None:
        """Return the supervisor's request, or None if it has made none.

        The file stays open, since a process that has changed its user cannot open it by itself.
        """
        try:
            if self._request_file is None:
                path = self._journal.stem + pause_requests.SUFFIX
                self._request_file = OwnFile(path, os.O_CREAT, os.O_RDONLY)
            descriptor = self._request_file.descriptor()
            system_calls.rewind(descriptor)
            return pause_requests.decode(system_calls.read(descriptor, pause_requests.SIZE))
        except OSError:  # the supervisor or the run's folder has gone
            return None


class _LoopBreakpoint:
    """Calls `pause` once, when a loop that the main thread is in begins its next iteration.

    That is the outermost loop, unless `in_any_loop` is set.
    """

    def __init__(self, journal: Journal, pause: Callable[[], None], in_any_loop: bool) -> None:
        self._guarded_start_tracing = journal.catch_errors(self._start_tracing)
        self._pause = journal.catch_errors(pause)
        self._in_any_loop = in_any_loop
        self._loops: dict[int, list[CodeLoop]] = {}  # by the id of their frame

    def set_on_main_thread(self) -> None:
        """Have the main thread call `__bool__`. Only a thread itself can switch on its tracing.

        `PyObject_IsTrue` has the signature of a pending call. Unlike a ctypes callback, it passes
        on an exception that one of the job's signal handlers raises meanwhile.
        https://docs.python.org/3/c-api/init.html#c.Py_AddPendingCall
        """
        api = ctypes.pythonapi
        api["Py_AddPendingCall"](api["PyObject_IsTrue"], ctypes.py_object(self))

    def __bool__(self) -> bool:
        self._guarded_start_tracing(sys._getframe().f_back)
        return False  # a pending call returns 0 if it succeeds

    def _start_tracing(self, innermost: FrameType | None) -> None:
        if sys.gettrace() not in (None, _trace_no_calls):
            return  # a thread has one trace function, and a debugger or a coverage tool has set it
        for frame in reversed(list(frames.outward(innermost))):
            loops = loops_at(frame) if frames.owner(frame) == frames.USER else []
            if not loops:
                continue
            self._loops[id(frame)] = loops if self._in_any_loop else loops[:1]
            frame.f_trace = self._trace
            sys.settrace(_trace_no_calls)
            if not self._in_any_loop:
                return

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        loops = self._loops.get(id(frame), [])
        if event != "line" or not any(_is_between_iterations(frame, loop) for loop in loops):
            return self._trace
        self._loops.clear()
        sys.settrace(None)
        self._pause()
        # Before 3.13, Python now writes back the copy of the frame's variables that it made before
        # this call. Refresh it, or a flag that the job's SIGTERM handler has set would be undone.
        frame.f_locals  # noqa: B018
        return None


def _is_between_iterations(frame: FrameType, loop: CodeLoop) -> bool:
    if loop.is_while and sys.version_info < (3, 10):
        # `while True:` has no instruction on its line that a later iteration comes back to.
        return frame.f_lasti == loop.head
    return frame.f_lineno == loop.first_line


def _trace_no_calls(frame: FrameType, event: str, _: object) -> None:
    """Switch tracing on for the frames that have an `f_trace`, and for no others."""
