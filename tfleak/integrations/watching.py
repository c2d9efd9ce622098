"""The context manager that `tfleak.watch()` returns."""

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
from tfleak.analysis import keep_only_the_block
from tfleak.integrations import cells
from tfleak.integrations.block_report import BlockReport
from tfleak.recording import secrets
from tfleak.recording.events import FORMAT_VERSION, Ended, Launch, Opened, UserText
from tfleak.recording.events.supervisor import MIN_RETAINED_BYTES
from tfleak.recording.reader import RecordingError, read_recording
from tfleak.recording.streams import Recording, Stream
from tfleak.recording.writer import now
from tfleak.resolve import data_files
from tfleak.resolve.pipeline import resolve
from tfleak.session.sizes import parse_size


class Watching:
    """Records memory while its block runs. `report` is available once the block has ended."""

    _own_steps = False  # if true, only `Block.step` marks a step

    def __init__(self, min_retained: int | str | None = None) -> None:
        self._min_retained = (
            MIN_RETAINED_BYTES if min_retained is None else parse_size(min_retained)
        )
        self._block: Block | None = None
        # The report or, while there is none, the reason why.
        self._outcome: BlockReport | str = "The block has not begun: use `with tfleak.watch()`."

    @property
    def report(self) -> BlockReport:
        if isinstance(self._outcome, str):
            raise RuntimeError(self._outcome)
        return self._outcome

    def __enter__(self) -> "Watching":
        if self._block:
            raise RuntimeError("This watch has already begun. Call `tfleak.watch()` for another.")
        launch = _launch_event(self._min_retained)
        # A block has no supervisor process, so build the stream that one would have written.
        self._opened = Opened(FORMAT_VERSION, "supervisor", os.getpid(), os.getppid(), now())
        self._supervisor_stream = Stream(self._opened, [launch])
        self._folder = tempfile.mkdtemp(prefix="tfleak-")
        try:
            settings = Settings(self._folder, min_retained=self._min_retained, in_block=True)
            self._block = Block(settings, self._own_steps)
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        self._outcome = "The report is ready only after the `with` block."
        return self

    def __exit__(
        self,
        exception_type: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block, self._block = self._block, None
        if block is None or os.getpid() != self._opened.pid:
            self._outcome = "The report is in the process that began the block, not in its child."
            return
        try:
            block.end()
            recording = read_recording(self._folder)
        except RecordingError as error:
            self._outcome = f"There is no report: {error}. Is the disk full?"
            return
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        [stream] = recording.streams
        stream.events += data_files.missing(recording)
        resolve(recording)
        self._supervisor_stream.events.append(Ended(now(), "exited", 0))
        keep_only_the_block(stream)
        cells.name_cells(stream)
        exception_name = exception_type.__name__ if exception_type else None
        self._outcome = BlockReport(Recording([self._supervisor_stream, stream]), exception_name)


def _launch_event(min_retained: int) -> Launch:
    """Describe this process as the supervisor describes a job that it starts."""
    command = ["ipython"] if cells.running_shell() else sys.orig_argv
    launch = Launch(
        command=[UserText(word) for word in command],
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
