"""`with tfleak.watch()`."""

import contextlib
import os
import platform
import shutil
import sys
import tempfile
from types import TracebackType

from tfleak import __version__
from tfleak.agent.block import Block
from tfleak.agent.settings import Settings
from tfleak.analysis.model.block import drop_older_slack, place_older_datasets
from tfleak.analysis.policy import LEAST_RETAINED
from tfleak.integrations import cells
from tfleak.integrations.block_report import BlockReport
from tfleak.recording import secrets
from tfleak.recording.events import FORMAT_VERSION, Ended, Launch, Opened, UserText
from tfleak.recording.reader import RecordingError, read_recording
from tfleak.recording.streams import Recording, Stream
from tfleak.recording.writer import now
from tfleak.session.sizes import parse_size


class Watching:
    """Records while its block runs. `report` is there once the block has ended."""

    _own_steps = False

    def __init__(self, min_retained: int | str | None = None) -> None:
        self._min_retained = LEAST_RETAINED if min_retained is None else parse_size(min_retained)
        self._block: Block | None = None
        self._outcome: BlockReport | str = "The block has not begun: use `with tfleak.watch()`."

    @property
    def report(self) -> BlockReport:
        if isinstance(self._outcome, str):
            raise RuntimeError(self._outcome)
        return self._outcome

    def __enter__(self) -> "Watching":
        if self._block:
            raise RuntimeError("This watch has already begun. Call `tfleak.watch()` for another.")
        launch = _launch(self._min_retained)
        self._opened = Opened(FORMAT_VERSION, "supervisor", os.getpid(), os.getppid(), now())
        self._outside = Stream(self._opened, [launch])
        self._folder = tempfile.mkdtemp(prefix="tfleak-")
        try:
            given = Settings(self._folder, min_retained=self._min_retained, in_block=True)
            self._block = Block(given, self._own_steps)
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        self._outcome = "The report is ready only after the `with` block."
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        block, self._block = self._block, None
        if block is None or os.getpid() != self._opened.pid:
            self._outcome = "The report is in the process that began the block, not in its child."
            return
        try:
            block.end()
            [stream] = read_recording(self._folder).streams
        except RecordingError as error:
            self._outcome = f"There is no report: {error}. Is the disk full?"
            return
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._outside.events.append(Ended(now(), "exited", 0))
        drop_older_slack(stream)
        place_older_datasets(stream)
        cells.name_cells(stream)
        self._outcome = BlockReport(
            Recording([self._outside, stream]), kind.__name__ if kind else None
        )


def _launch(min_retained: int) -> Launch:
    launch = Launch(
        command=[UserText(word) for word in (["ipython"] if cells.shell() else sys.orig_argv)],
        directory=UserText(""),
        tfleak_version=__version__,
        platform=f"{platform.system()}-{platform.release()}-{platform.machine()}",
        cpus=os.cpu_count(),
        limit_bytes=None,
        limit_source=None,
        min_retained_bytes=min_retained,
        secret_checksums=secrets.in_environment(os.environ),
    )
    with contextlib.suppress(OSError):  # the folder may have been deleted
        launch.directory = UserText(os.getcwd())
    with contextlib.suppress(ImportError):  # a job under `tfleak run` may have no psutil
        from tfleak.supervisor.limits import MemoryLimit

        limit = MemoryLimit()
        launch.limit_bytes, launch.limit_source = limit.bytes, limit.source
    return launch
