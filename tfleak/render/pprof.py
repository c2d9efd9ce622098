"""Renders a report as a heap profile, for pprof and the flame-graph tools that read its format.

The format is https://github.com/google/pprof/blob/main/proto/profile.proto. The messages below
have only the fields that tfleak writes. A field that holds text is an index into `string_table`.
"""

import gzip
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage

from tfleak.render.wording import PART_LABELS, printable
from tfleak.report import Peak, PeakHolder, Report, Role
from tfleak.report.call_paths import PathFrame
from tfleak.report.words import device_name, format_location

# Tools show `inuse_space` first, because Go's heap profiles have that name.
_RAM = "inuse_space"
_GPU = "gpu_inuse_space"
_PEAK_TENSORS = "peak_tensor_space"


@dataclass
class _ValueType(BaseMessage):
    type: Annotated[int, Field(1)]
    unit: Annotated[int, Field(2)]


@dataclass
class _Label(BaseMessage):
    key: Annotated[int, Field(1)]
    text: Annotated[int, Field(2)]


@dataclass
class _Sample(BaseMessage):
    location_ids: Annotated[list[int], Field(1, packed=True)]  # innermost first
    values: Annotated[list[int], Field(2, packed=True)]  # one for each sample type
    labels: Annotated[list[_Label], Field(3)]


@dataclass
class _Line(BaseMessage):
    function_id: Annotated[int, Field(1)]
    line: Annotated[int, Field(2)]


@dataclass
class _Location(BaseMessage):
    id: Annotated[int, Field(1)]
    line: Annotated[_Line, Field(4)]


@dataclass
class _Function(BaseMessage):
    # It has no system name. Given one, pprof would take "<module>" for C++ and shorten it.
    id: Annotated[int, Field(1)]
    name: Annotated[int, Field(2)]
    filename: Annotated[int, Field(4)]


@dataclass
class _Profile(BaseMessage):
    sample_types: Annotated[list[_ValueType], Field(1)] = field(default_factory=list)
    samples: Annotated[list[_Sample], Field(2)] = field(default_factory=list)
    locations: Annotated[list[_Location], Field(4)] = field(default_factory=list)
    functions: Annotated[list[_Function], Field(5)] = field(default_factory=list)
    string_table: Annotated[list[str], Field(6)] = field(default_factory=list)
    comments: Annotated[list[int], Field(13, packed=True)] = field(default_factory=list)
    default_sample_type: Annotated[int, Field(14)] = 0


@dataclass(frozen=True)
class _Measurement:
    """The bytes of one call path, of one sample type."""

    sample_type: str
    frames: Sequence[PathFrame]  # innermost first
    pid: int
    bytes: int


def render_pprof(report: Report) -> bytes:
    """Return the gzipped profile. The same report always gives the same bytes."""
    measurements = list(_measurements(report))
    present = {measurement.sample_type for measurement in measurements}
    # Tools that ignore the default sample type show the last one.
    sample_types = [name for name in (_PEAK_TENSORS, _GPU) if name in present] + [_RAM]

    builder = _ProfileBuilder(sample_types)
    for measurement in measurements:
        builder.add(measurement)
    return gzip.compress(bytes(builder.finish(report.headline)), mtime=0)


def _measurements(report: Report) -> Iterator[_Measurement]:
    for path in report.call_paths:
        frames = path.frames or (PathFrame(PART_LABELS[path.part]),)
        if path.device == "host":
            yield _Measurement(_RAM, frames, path.pid, path.bytes)
        else:
            on_device = (*frames, PathFrame(device_name(path.device)))
            yield _Measurement(_GPU, on_device, path.pid, path.bytes)
    for peak in report.peaks:
        for holder in peak.holders:
            yield _Measurement(_PEAK_TENSORS, _tensor_frames(peak, holder), peak.pid, holder.bytes)


def _tensor_frames(peak: Peak, holder: PeakHolder) -> list[PathFrame]:
    """Return the frames that group a peak's tensors: by device, role, and then layer or line."""
    frames = [PathFrame(holder.what)]
    if holder.layer or holder.file:
        frames.append(PathFrame(holder.layer or "", holder.file, holder.line))
    if holder.role is not Role.OTHER:
        frames.append(PathFrame(holder.role.noun))
    frames.append(PathFrame(device_name(peak.device)))
    return frames


def _frame_name(frame: PathFrame) -> str:
    """Return a name that has the line, since flame graphs merge the frames that share a name."""
    if frame.file is None:
        return frame.name
    location = format_location(frame.file, frame.line)
    return f"{frame.name} ({location})" if frame.name else location


class _ProfileBuilder:
    """Numbers the strings and frames of a profile as its samples are added."""

    def __init__(self, sample_types: Sequence[str]) -> None:
        self._sample_types = sample_types
        self._profile = _Profile()
        self._string_indices = {"": 0}
        self._frame_ids: dict[PathFrame, int] = {}

    def add(self, measurement: _Measurement) -> None:
        values = [0] * len(self._sample_types)
        values[self._sample_types.index(measurement.sample_type)] = measurement.bytes
        location_ids = [self._frame_id(frame) for frame in measurement.frames]
        pid = _Label(self._string("pid"), self._string(str(measurement.pid)))
        self._profile.samples.append(_Sample(location_ids, values, [pid]))

    def finish(self, comment: str) -> _Profile:
        profile = self._profile
        for name in self._sample_types:
            profile.sample_types.append(_ValueType(self._string(name), self._string("bytes")))
        profile.default_sample_type = self._string(_RAM)
        profile.comments.append(self._string(comment))
        profile.string_table = list(self._string_indices)
        return profile

    def _frame_id(self, frame: PathFrame) -> int:
        """Return the id that a frame's location and its function share."""
        if frame not in self._frame_ids:
            number = len(self._frame_ids) + 1
            self._frame_ids[frame] = number
            name, filename = self._string(_frame_name(frame)), self._string(frame.file or "")
            self._profile.functions.append(_Function(number, name, filename))
            self._profile.locations.append(_Location(number, _Line(number, frame.line or 0)))
        return self._frame_ids[frame]

    def _string(self, text: str) -> int:
        """Return a text's index. It is made printable, because pprof prints it as it is."""
        return self._string_indices.setdefault(printable(text), len(self._string_indices))
