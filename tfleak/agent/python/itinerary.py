"""Reads the work that a running loop has yet to do from its source."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any, Hashable

from tfleak.agent.ahead import keras_fit, later_work
from tfleak.agent.ahead.branches import LoopReading
from tfleak.agent.ahead.statements import Lines
from tfleak.agent.journal import Journal
from tfleak.agent.python import frames, source
from tfleak.recording.events import Loop, Sample, Work


class Itinerary:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._readings: dict[Hashable, LoopReading] = {}
        self._by_loop: dict[int, LoopReading] = {}
        self._by_frame: dict[int, LoopReading] = {}

    def fill(self, sample: Sample, loop_ids: list[int], loop_frames: list[FrameType]) -> None:
        counters = []
        for loop, frame in zip(loop_ids, loop_frames):
            if loop in self._by_loop:
                counters += self._by_loop[loop].read_counters(frame)
        sample.counters = counters or None

    def describe_loop(self, event: Loop, site: Any) -> None:
        file = site.frame.f_code.co_filename
        loops = [
            node
            for node in ast.walk(source.parse(file))
            if isinstance(node, (ast.For, ast.While))
            and node.lineno <= site.line <= source.last_line(node)
        ][-1:]
        if not site.enclosing or site.frame is not site.enclosing[-1].frame:
            self._by_loop[event.id] = self._reading(site, site.frame, loops)
            self._by_frame[id(site.frame.f_code)] = self._by_loop[event.id]
        reading = self._by_frame[id(site.frame.f_code)]
        event.may_stop_early = any(loop.lineno in reading.can_end_early for loop in loops)
        event.followed_by = _work_after(site, loops[0].lineno if loops else site.line)

    def describe_keras(self, event: Loop, site: Any, run: FrameType, has_begun: bool) -> None:
        if event.kind != "epoch":
            event.followed_by = _work_after(site, site.line)
        if event.kind not in ("fit", "epoch") or not has_begun:
            return
        fit = keras_fit.read(run)
        reading = self._reading(site, run, fit.loop)
        if event.kind == "epoch":
            event.may_stop_early = keras_fit.STEPS_LINE in reading.can_end_early
            return
        self._by_loop[event.id] = reading
        event.may_stop_early = bool(reading.can_end_early) or fit.fewest_epochs is not None
        if not reading.can_end_early:
            event.fewest_rounds = fit.fewest_epochs or 0
        if later_work.in_block(run, keras_fit.FILE, fit.afterwards, fit.loop):
            event.followed_by.insert(0, Work("callback", event.frame))

    def _reading(self, site: Any, frame: FrameType, loop: Any) -> LoopReading:
        key = (site.key, frame is site.frame)
        if key not in self._readings:
            place = Lines(site.frame.f_code.co_filename, site.line, site.line)
            depth = len(site.enclosing)
            self._readings[key] = LoopReading(self._journal, frame, loop, place, depth)
        return self._readings[key]


def _work_after(site: Any, first_line: int) -> list[Work]:
    places = [(site.frame, first_line)]
    places += [(caller, caller.f_lineno) for caller in site.callers]
    found: dict[str, Work] = {}
    for frame, line in places:
        last_line = None
        if site.enclosing and frame is site.enclosing[-1].frame:
            last_line = site.enclosing[-1].code.last_line
        for kind, place in later_work.after_line(frame, line, last_line).items():
            if kind not in found:
                found[kind] = Work(kind, frames.describe(place.file, place.first, ""))
    return list(found.values())
