"""The ledger for one block of a process that is already running."""

from __future__ import annotations

from tfleak.agent.ledger.library import FIRST_LINE, Ledger, Reading, readers

_OF_A_LINE = ("bytes", "tensor_bytes", "framework_bytes", "kernels", "room")
_READS_FOR_ALL_HOLDERS = 8


class VisitingLedger(Ledger):
    """The first reader wakes the ledger, and the last leaves it empty and at rest. One that joins
    others counts each line from where it stands."""

    def __init__(self) -> None:
        super().__init__()
        self._before: dict[int, Reading] = {}
        self._native.tfleak_touch_lines()
        for _ in range(_READS_FOR_ALL_HOLDERS):
            lines = (each for each in super().changed_holders() if each.holder >= FIRST_LINE)
            self._before.update((each.holder, Reading.from_buffer_copy(each)) for each in lines)

    def changed_holders(self) -> list[Reading]:
        readings = super().changed_holders()
        for reading in readings:
            before = self._before.get(reading.holder)
            if before:
                for name in _OF_A_LINE:
                    setattr(reading, name, max(getattr(reading, name) - getattr(before, name), 0))
                for device, size in enumerate(before.device_bytes):
                    reading.device_bytes[device] = max(reading.device_bytes[device] - size, 0)
        return readings

    def post_to(self, descriptor: int, offset: int) -> None:
        """Only a supervisor reads the bulletin."""

    def leave(self) -> None:
        readers.remove(self)
        if not readers:
            self.stop_reading_frames()
            self._native.tfleak_rest(True)

    def _watch_lines(self) -> str | None:
        self._native.tfleak_rest(False)
        self._native.tfleak_interpose()
        return super()._watch_lines() if self.real_allocator() else "malloc cannot be hooked here"
