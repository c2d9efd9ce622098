"""The context manager that `tfleak.watch()` returns, and the report that it leaves.

It is too late for `LD_PRELOAD`, so the first block points every loaded library's calls to `malloc`
at the ledger. Those native hooks stay when the block ends, and then only pass each call on.
"""

import contextlib
import html
import importlib.util
import io
import json
import os
import platform
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import cached_property
from types import TracebackType
from typing import Any

from tfleak import __version__
from tfleak.agent.settings import Settings
from tfleak.agent.temporary_watch import TemporaryWatch
from tfleak.analysis import Analysis, Policy, keep_only_the_block
from tfleak.integrations import cells
from tfleak.recording import secrets
from tfleak.recording.events import FORMAT_VERSION, Ended, Launch, Opened, UserText
from tfleak.recording.events.supervisor import MIN_RETAINED_BYTES
from tfleak.recording.reader import RecordingError, read_recording
from tfleak.recording.streams import Recording, Stream
from tfleak.recording.writer import now
from tfleak.render.formats import FORMATS
from tfleak.report import Finding, Report
from tfleak.report.words import parse_size
from tfleak.resolve import data_files
from tfleak.resolve.pipeline import resolve

_WIDTH = 100


class BlockReport:
    """The diagnosis of one block. It prints as the terminal's report, and notebooks show HTML."""

    def __init__(
        self, recording: Recording, exception: str | None = None, policy: Policy | None = None
    ) -> None:
        self._policy = policy
        self._recording = recording
        self._exception = exception

    @property
    def verdict(self) -> str:
        """One of leak, retained, allocator, healthy or inconclusive."""
        return self._report.verdict

    @property
    def headline(self) -> str:
        return self._report.headline

    @property
    def findings(self) -> list[Finding]:
        """The findings, worst first. Each has the fields of one in report.json as attributes."""
        return self._report.findings

    @property
    def notes(self) -> list[str]:
        """What could not be measured, and why."""
        return [str(note) for note in self._report.notes]

    def to_dict(self) -> dict[str, Any]:
        """Return everything that report.json would contain."""
        fields: dict[str, Any] = json.loads(FORMATS["json"](self._report))
        return fields

    def __str__(self) -> str:
        # Under `tfleak run`, the job may be in an environment without tfleak's dependencies.
        if not importlib.util.find_spec("rich"):
            return FORMATS["markdown"](self._report)
        from rich.console import Console

        from tfleak.render.terminal import print_report

        text = io.StringIO()
        console = Console(file=text, width=_WIDTH, color_system=None, force_jupyter=False)
        print_report(self._report, console)
        return text.getvalue().rstrip()

    __repr__ = __str__

    def _repr_html_(self) -> str | None:
        try:
            page = FORMATS["html"](self._report)
        except ImportError:
            return None
        return (
            f'<iframe title="tfleak report" sandbox="allow-scripts" srcdoc="{html.escape(page)}" '
            'style="width: 100%; height: 34em; border: 1px solid #8884; resize: vertical"></iframe>'
        )

    @cached_property
    def _report(self) -> Report:
        """Analyse the recording when the report is first needed."""
        from tfleak.resolve import symbols

        # The analysis names native frames by these events, so they must be added first.
        supervisor_stream = self._recording.streams[0]
        supervisor_stream.events += symbols.missing(self._recording)
        report = Analysis(self._recording, self._policy).report
        run = replace(report.run, exit_code=None)
        if self._exception:
            end = "interrupted" if self._exception == "KeyboardInterrupt" else "exception"
            run = replace(run, end=end, ending=f"The block stopped with {self._exception}.")
        return replace(report, run=run)


class Watching:
    """Records memory while its block runs. `report` is available once the block has ended."""

    _own_steps = False  # if true, only `TemporaryWatch.step` marks a step

    def __init__(self, min_retained: int | str | None = None) -> None:
        self._min_retained = (
            MIN_RETAINED_BYTES if min_retained is None else parse_size(min_retained)
        )
        self._block: TemporaryWatch | None = None
        # The report or, while there is none, the reason why.
        self._outcome: BlockReport | str = "The block has not begun: use `with tfleak.watch()`."

    @property
    def report(self) -> BlockReport:
        if isinstance(self._outcome, str):
            raise RuntimeError(self._outcome)
        return self._outcome

    def __enter__(self) -> "Watching":
        """Start the agent in this process, recording into a temporary folder."""
        if self._block:
            raise RuntimeError("This watch has already begun. Call `tfleak.watch()` for another.")
        launch = _launch_event(self._min_retained)
        # A block has no supervisor process, so build the stream that one would have written.
        self._opened = Opened(FORMAT_VERSION, "supervisor", os.getpid(), os.getppid(), now())
        self._supervisor_stream = Stream(self._opened, [launch])
        self._folder = tempfile.mkdtemp(prefix="tfleak-")
        try:
            settings = Settings(self._folder, min_retained=self._min_retained, in_block=True)
            self._block = TemporaryWatch(settings, self._own_steps)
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
        """Stop the agent, read its recording for the report, and remove the folder."""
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
        # `resolve` reads the files' sizes, and removes the raw facts that name the files.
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
