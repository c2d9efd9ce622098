"""Pauses the job between two steps when the supervisor is about to stop it."""

from __future__ import annotations

import ctypes
import dis
import os
import sys
from types import FrameType
from typing import Any, Callable

from tfleak.agent.journal import Journal
from tfleak.agent.python import files, frames, source, threads
from tfleak.recording import pause_requests, private_files, system_calls
from tfleak.recording.descriptors import OwnFile
from tfleak.recording.writer import now

_SECONDS_BETWEEN_LOOKS = 0.01
_LONGEST_REQUEST = 64
_LOOKS_WITHOUT_RENEWAL = 300  # the supervisor is then taken for dead, and the job goes on
# A loop that has only just begun may be the one that saves the results, a file in each round.
_AGE_OF_A_MAIN_LOOP = 2.0


class Pauser:
    """Answers the supervisor's request for a pause (see `tfleak.recording.pause_requests`).

    A job that makes steps is paused by the hook that counts them. A plain Python loop calls no
    hook, so it is traced, but only from the request until its next round begins.
    """

    def __init__(
        self, journal: Journal, sample: Callable[[], None], post: Callable[[], None]
    ) -> None:
        self._journal = journal
        self._sample = sample
        self._post = post
        self.is_requested = False
        self._phase: int | None = None
        self._phase_began = 0.0
        self._steps_before_phase = 0
        self._has_seen_a_loop = False
        self._request_file: OwnFile | None = None  # only for a process that has changed its user
        self._traps: list[_LoopTrap] = []  # kept alive for their pending calls
        self._trapped: set[bool] = set()  # the values of `in_any_loop` that have had a trap

    def saw_phase(self, phase: int | None, steps: int) -> None:
        """Note which of its outermost loops the job was in at a sample."""
        if phase != self._phase:
            self._phase, self._phase_began = phase, now()
            self._steps_before_phase = steps
        self._has_seen_a_loop |= phase is not None

    def check(self, steps: int, requests: int) -> None:
        """Look for a request, and prepare to pause if there is one. The timer calls this."""
        request, status = self._read_request(), self._journal.status
        if request is None or request.is_withdrawn or status.is_paused:
            return
        # A server's steps are inside its requests, and it finishes those itself after SIGTERM.
        is_server = requests > 0 and 2 * requests >= steps
        status.needs_no_pause = is_server or not (steps or self._has_seen_a_loop)
        self._post()
        if status.needs_no_pause:
            return
        self.is_requested = True
        if self._phase is None or request.in_any_loop in self._trapped:
            return
        is_main_loop = status.at_step_limit or now() - self._phase_began >= _AGE_OF_A_MAIN_LOOP
        if steps and steps == self._steps_before_phase:
            is_main_loop = False  # the job's steps were made in another loop
        if request.in_any_loop or is_main_loop:
            trap = _LoopTrap(self._journal, self.pause, request.in_any_loop)
            self._traps.append(trap)
            self._trapped.add(request.in_any_loop)
            _call_on_main_thread(trap)

    def pause(self, at_step_limit: bool = False) -> None:
        """Keep the calling thread waiting until the supervisor releases it or falls silent."""
        status = self._journal.status
        self._sample()
        status.at_step_limit |= at_step_limit
        status.is_paused = True
        try:
            self._post()
            self._wait_for_release()
        finally:  # the job's signal handlers run during the wait, and may raise
            self.is_requested = status.is_paused = False
            self._trapped.clear()
            self._post()

    def _wait_for_release(self) -> None:
        # Looks are counted, and not seconds, since Ctrl-Z suspends the supervisor too.
        last, unchanged = None, 0
        while unchanged < _LOOKS_WITHOUT_RENEWAL:
            request = self._read_request()
            if request is not None and request.is_withdrawn:
                return
            unchanged = unchanged + 1 if request == last else 0
            last = request
            threads.sleep(_SECONDS_BETWEEN_LOOKS)

    def _read_request(self) -> pause_requests.Request | None:
        path = self._journal.stem + pause_requests.SUFFIX
        if not private_files.is_locked_out():
            return pause_requests.decode(files.read(path))
        try:
            return self._read_open_request(path)
        except OSError:  # the supervisor has gone
            return None

    def _read_open_request(self, path: str) -> pause_requests.Request | None:
        """Read it through a descriptor that stays open, as only the supervisor can open it."""
        if self._request_file is None:
            self._request_file = OwnFile(path, os.O_CREAT, os.O_RDONLY)
        descriptor = self._request_file.descriptor()
        system_calls.rewind(descriptor)
        return pause_requests.decode(system_calls.read(descriptor, _LONGEST_REQUEST))


class _LoopTrap:
    """Calls `pause` when one of the loops that the main thread is in next comes to its header."""

    def __init__(self, journal: Journal, pause: Callable[[], None], in_any_loop: bool) -> None:
        self._guarded_start_tracing = journal.guard(self._start_tracing)
        self._pause = journal.guard(pause)
        self._in_any_loop = in_any_loop
        # Where a round begins, by the id of the loop's frame.
        self._headers: dict[int, set[int]] = {}  # lines
        self._first_instructions: dict[int, set[int | None]] = {}

    def __bool__(self) -> bool:
        """Set the trap. See `_call_on_main_thread`."""
        self._guarded_start_tracing(sys._getframe().f_back)
        return False

    def _start_tracing(self, innermost: FrameType | None) -> None:
        if sys.gettrace() not in (None, _trace_no_calls):
            return  # a debugger or a coverage tool has the only place
        for frame in reversed(list(frames.outward(innermost))):
            if frames.owner(frame) != frames.USER:
                continue
            loops = source.loops_at(frame)
            if not loops:
                continue
            if not self._in_any_loop:
                loops = loops[:1]
            self._headers[id(frame)] = {loop.first_line for loop in loops}
            self._first_instructions[id(frame)] = {_start_without_header(frame, n) for n in loops}
            frame.f_trace = self._trace
            sys.settrace(_trace_no_calls)
            if not self._in_any_loop:
                break

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        is_at_header = frame.f_lineno in self._headers.get(id(frame), ())
        is_at_start = frame.f_lasti in self._first_instructions.get(id(frame), ())
        if event != "line" or not (is_at_header or is_at_start):
            return self._trace
        self._headers.clear()
        self._first_instructions.clear()
        sys.settrace(None)
        self._pause()
        # Before 3.13, Python now writes back the copy of the frame's variables that it made before
        # this call. Refresh it, or a flag that the job's SIGTERM handler has set would be undone.
        frame.f_locals  # noqa: B018
        return None


def _start_without_header(frame: FrameType, loop: source.Loop) -> int | None:
    """Return the offset at which each round begins, if the loop's header is not run for each.

    Before 3.10, `while True:` has no instruction that a later round comes back to.
    """
    if sys.version_info >= (3, 10) or not loop.is_while:
        return None
    for offset, line in dis.findlinestarts(frame.f_code):
        if loop.first_line < line <= loop.last_line:
            return offset
    return None


def _trace_no_calls(frame: FrameType, event: str, _: object) -> None:
    """Switch tracing on for the frames that have an `f_trace`, and for no others."""


def _call_on_main_thread(trap: _LoopTrap) -> None:
    """Have the main thread test the truth of `trap`, which the caller must keep alive.

    `PyObject_IsTrue` has the signature of a pending call. Unlike a ctypes callback, it passes on an
    exception that one of the job's signal handlers raises meanwhile.
    https://docs.python.org/3/c-api/init.html#c.Py_AddPendingCall
    """
    api = ctypes.pythonapi
    api["Py_AddPendingCall"](api["PyObject_IsTrue"], ctypes.py_object(trap))
