"""How the run went, apart from its memory: its end, its cgroup, its environment and its gaps."""

from collections.abc import Sequence
from statistics import median_low

from tfleak.analysis.model.job import Job
from tfleak.analysis.model.phases import HANDLED
from tfleak.analysis.model.space import Space
from tfleak.analysis.sections.last_moment import earlier_stalls
from tfleak.recording.events import (
    CgroupSample,
    Ended,
    Exit,
    Interpreter,
    NoGpu,
    Note,
    Sample,
    TensorFlow,
    TreeSample,
    Tried,
)
from tfleak.recording.streams import Recording
from tfleak.report import Cgroup, ChangeRow, Run, notes
from tfleak.report.words import MIB

_SIGNALS = {
    "SIGKILL": ", with no sign that the kernel's OOM killer sent it",
    "SIGTERM": ", as a scheduler sends at its time limit or to preempt",
    "SIGSEGV": ": native code crashed",
    "SIGBUS": ": native code crashed, or shared memory ran out",
    "SIGABRT": ": native code gave up, as it does when an allocation fails",
}


def describe_run(job: Job) -> Run:
    recording = job.recording
    launch, ended = job.launch, recording.last(Ended)
    exits = [stream.last(Exit) for stream in recording.agents]
    exception = next((exit.exception for exit in exits if exit and exit.exception), None)
    end = ended.end if ended else None
    if ended and end == "exited" and ended.exit_code and exception:
        end = "interrupted" if exception == "KeyboardInterrupt" else "exception"
    tree, samples = job.tree, recording.all(Sample)
    peaks = [sample.peak_bytes for sample in tree] + [sample.rss or 0 for sample in samples]
    times = [s.time for s in tree] + [s.time for s in samples] + ([ended.time] if ended else [])
    steps = [stream.progress.steps for stream in recording.agents] + [s.steps for s in samples]
    # Workers share out the requests, where ranks each make every step.
    servers = [p for p in job.leads if any(phase.kind in HANDLED for phase in p.phases)]
    steps = [sum(p.timeline.samples[-1].steps for p in servers)] if servers else steps
    loops = [p.axes[-1] for process in job.leads for p in process.phases if not p.is_preparation]
    own = {process.rank for process in job.leads if process.phases or process.tensorflow}
    rank = own.pop() if len(own) == 1 else launch.rank if launch else None
    own_source = launch.limit_source if launch else None
    shared = launch if launch and not launch.given_limit_bytes else None  # --limit is each rank's
    return Run(
        command=list(launch.command) if launch else [],
        exit_code=ended.exit_code if ended else None,
        end=end,
        ending=_ending(end, job, exception),
        is_running=recording.is_growing,
        host=launch.host if launch and rank is not None else None,
        rank=rank,
        ranks=launch.ranks if launch else None,
        seconds=round(max(times) - recording.streams[0].opened.time, 2) if times else None,
        steps=max(steps, default=0) or sum(a.repetitions for a in loops if a.unit != "second"),
        epochs=max((sample.epochs for sample in samples), default=0),
        peak_host_bytes=max(peaks, default=0) or None,
        late_host_bytes=_late(tree),
        changes=[_change(text, recording) for text in launch.changes] if launch else [],
        limit_bytes=launch.judged_limit_bytes if launch else None,
        limit_source="--limit" if launch and launch.given_limit_bytes else own_source,
        shared_limit=shared.shared_limit if shared else None,
        ranks_on_node=shared.ranks_on_node if shared else None,
    )


def _late(tree: Sequence[TreeSample]) -> int | None:
    most = max((sample.steps for sample in tree), default=0)
    # Those at the very last step are mostly of the job's exit.
    late = [s for s in tree if 0.75 * most <= s.steps < most] or tree[len(tree) * 3 // 4 :]
    return median_low(sample.bytes for sample in late) if late else None


def _change(text: str, recording: Recording) -> ChangeRow:
    tried = [each for each in recording.all(Tried) if each.change == text]
    error = next((each.error for each in tried if each.error), None)
    mallocs = [each.malloc for each in recording.all(TensorFlow)]
    by_variable = "=" in text and "@" not in text
    applied = bool(tried) or by_variable or any(f"lib{text}" in malloc for malloc in mallocs)
    return ChangeRow(change=text, applied=applied and not error, error=error)


def _ending(end: str | None, job: Job, exception: str | None) -> str | None:
    ended = job.recording.last(Ended)
    if ended is None:
        if job.recording.is_growing:
            return "The job is still running. This is the report so far."
        killed = "The recording has no end, so tfleak was killed too, or its disk filled up."
        return killed + (" Memory was at the limit just before." if job.ran_out else "")
    if job.is_attached and end != "oom-killed":
        return "The job ended while tfleak watched." if end == "exited" else None
    if ended.limit == "forecast":
        return "tfleak stopped the job, having seen enough."
    meaning = _SIGNALS.get(ended.signal or "", "")
    text = {
        "exception": f"The job stopped with {exception} (exit code {ended.exit_code}).",
        "interrupted": "The job was interrupted.",
        "limit": f"tfleak stopped the job at --max-{ended.limit}."
        if ended.limit
        else "tfleak stopped the job at the limit that it was given.",
        "oom-killed": "The job ran out of memory, and the kernel killed it.",
        "signal": f"The job was ended by {ended.signal}{meaning}.",
        "exited": f"The job exited with code {ended.exit_code}." if ended.exit_code else None,
    }.get(end or "")
    if ended.oom_kill and end != "oom-killed" and ended.exit_code:
        return f"{text} While it ran, the kernel killed a process for lack of memory."
    return text


def describe_cgroup(recording: Recording) -> Cgroup | None:
    peak = max(recording.all(CgroupSample), key=lambda s: s.anonymous + s.shared, default=None)
    if peak is None:
        return None
    return Cgroup(anonymous_bytes=peak.anonymous, shared_bytes=peak.shared, file_bytes=peak.files)


def describe_environment(job: Job) -> dict[str, str]:
    recording, processes, environment = job.recording, job.processes, {}
    if recording.launch:
        environment = {
            "tfleak": recording.launch.tfleak_version,
            "platform": recording.launch.platform,
        }
        environment.update(recording.launch.environment)
        if cpus := recording.launch.usable_cpus or recording.launch.cpus:
            environment["cpus"] = str(cpus)
    main = next((process for process in processes if process.tensorflow), None)
    interpreter = main.stream.last(Interpreter) if main else recording.last(Interpreter)
    if interpreter:
        environment["python"] = interpreter.version
    if main and main.tensorflow:
        environment["tensorflow"] = main.tensorflow.version
        environment.update((name, value) for name, value in main.settings.items() if name != "rank")
        environment["malloc"] = main.tensorflow.malloc
        environment.update(main.tensorflow.environment)
    return environment


def collect_notes(job: Job) -> list[notes.Note]:
    """Return what could not be measured and why, with each note only once."""
    recording = job.recording
    found = _gpu_notes(job)
    for recorded in recording.all(Note):
        found.append(notes.RecordedNote(recorded.text, recorded.detail))
    found += _coverage_notes(job)
    for space in job.hosts.values():
        found += _process_notes(space)
    damaged = sum(stream.damaged_lines for stream in recording.streams)
    if damaged:
        found.append(notes.DamagedLines(damaged))
    return list(dict.fromkeys(found))


def _gpu_notes(job: Job) -> list[notes.Note]:
    absences = job.recording.all(NoGpu)
    if absences:
        return [notes.NoGpuFound(absence.reason) for absence in absences]
    if job.tree and not job.cards.gpus:
        return [notes.NvmlNotStarted()]
    return []


def _coverage_notes(job: Job) -> list[notes.Note]:
    """Return notes on the parts of the job that the recording does not cover."""
    recording = job.recording
    write_errors = {stream.progress.write_error for stream in recording.streams} - {0}
    found: list[notes.Note] = [notes.RecordingCutShort(error) for error in write_errors]
    if job.is_attached and not job.processes:
        found.append(notes.WatchedFromOutside())
    elif not recording.agents and not write_errors:
        found.append(notes.NoPythonProcess())
    elif recording.agents and not any(process.tensorflow for process in job.processes):
        found.append(notes.NoTensorFlow())
    return found


def _process_notes(space: Space) -> list[notes.Note]:
    """Return the notes on the process whose host memory this is."""
    process = space.process
    found: list[notes.Note] = []
    if not process.lead:
        found += map(notes.Remark, earlier_stalls(process))
    if process.tensorflow:
        found += _allocator_notes(process.tensorflow)

    has_estimates = any(
        usage.peak >= MIB and usage.method == "estimated" and usage.node.data_origin is None
        for usage in space.stages.values()
    )
    if process.topology.mixed_holders and has_estimates:
        found.append(notes.IndistinctPipelines())

    unsized = [
        process.mention(usage.node)
        for usage in space.stages.values()
        if usage.bound == "fixed" and not usage.known and any(usage.iterators)
    ]
    if unsized:
        found.append(notes.UnsizedElements(tuple(unsized[:3])))
    return found


def _allocator_notes(tensorflow: TensorFlow) -> list[notes.Note]:
    """Return a note if the job preloads an allocator that failed to load, or that hides lines."""
    preload = tensorflow.environment.get("LD_PRELOAD", "")
    requested = [name for name in ("tcmalloc", "jemalloc", "mimalloc") if name in preload]
    if not requested:
        return []
    # The loader only warns of a preload that fails, and runs on without it.
    if not any(name in tensorflow.malloc for name in requested):
        return [notes.AllocatorNotLoaded(requested[0], tensorflow.malloc, preload)]
    if tensorflow.lines:
        return [notes.UntracedCppObjects(requested[0])]
    return []
