"""Describes the run itself: its end, its cgroup, its environment and what was not measured."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

from tfleak.analysis.model.job import Job
from tfleak.analysis.model.phases import HANDLED
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.sections.stalls import describe_earlier_stall
from tfleak.analysis.trials import changed_call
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
from tfleak.recording.events.pipelines import SHUFFLES
from tfleak.recording.streams import Recording
from tfleak.report import Cgroup, ChangeRow, Run, notes
from tfleak.report.words import MIB

_LATE_SHARE = 0.75  # the late size is measured from this share of the run on
_ALMOST_NOTHING = 0.1  # of what a buffer's elements need. No error of measurement is this large
_MAX_UNSIZED_NAMED = 3
_SIGNAL_MEANINGS = {
    "SIGKILL": ", with no sign that the kernel's OOM killer sent it",
    "SIGTERM": ", as a scheduler sends at its time limit or to preempt",
    "SIGSEGV": ": native code crashed",
    "SIGBUS": ": native code crashed, or shared memory ran out",
    "SIGABRT": ": native code aborted, as it does when an allocation fails",
}


def describe_run(job: Job) -> Run:
    """Return the report's record of the job's command, length, limit and end."""
    recording, launch = job.recording, job.launch
    ended = recording.last(Ended)
    exception = _uncaught_exception(recording)
    end = _classify_end(ended, exception) if ended else None
    samples = recording.all(Sample)
    sizes = [sample.peak_bytes for sample in job.tree] + [sample.rss or 0 for sample in samples]
    run = Run(
        command=[],
        exit_code=ended.exit_code if ended else None,
        end=end,
        ending=_describe_ending(job, ended, exception),
        is_running=recording.is_growing,
        host=None,
        rank=_find_rank(job),
        ranks=None,
        seconds=_recorded_seconds(job),
        steps=_count_steps(job),
        epochs=max((sample.epochs for sample in samples), default=0),
        peak_host_bytes=max(sizes, default=0) or None,
        late_host_bytes=_late_size(job.tree),
        changes=[],
        limit_bytes=None,
        limit_source=None,
    )
    if launch is None:
        return run

    run = replace(
        run,
        command=list(launch.command),
        host=None if run.rank is None else launch.host,
        ranks=launch.ranks,
        changes=[_describe_change(change, recording) for change in launch.changes],
        limit_bytes=launch.judged_limit_bytes,
    )
    if launch.given_limit_bytes:  # that is each rank's own, and is not shared with its node
        return replace(run, limit_source="--limit")
    return replace(
        run,
        limit_source=launch.limit_source,
        shared_limit=launch.shared_limit,
        ranks_on_node=launch.ranks_on_node,
    )


def _uncaught_exception(recording: Recording) -> str | None:
    """Return the type of the first exception that ended one of the job's processes."""
    for stream in recording.agents:
        event = stream.last(Exit)
        if event and event.exception:
            return event.exception
    return None


def _classify_end(ended: Ended, exception: str | None) -> str:
    if ended.end == "exited" and ended.exit_code and exception:
        return "interrupted" if exception == "KeyboardInterrupt" else "exception"
    return ended.end


def _find_rank(job: Job) -> int | None:
    """Return the rank that the job's working processes agree on, or else the launcher's."""
    ranks = {process.rank for process in job.leads if process.phases or process.tensorflow}
    if len(ranks) == 1:
        return ranks.pop()
    return job.launch.rank if job.launch else None


def _recorded_seconds(job: Job) -> float | None:
    recording = job.recording
    times = [sample.time for sample in job.tree] + [sample.time for sample in recording.all(Sample)]
    ended = recording.last(Ended)
    if ended:
        times.append(ended.time)
    if not times:
        return None
    return round(max(times) - recording.streams[0].opened.time, 2)


def _count_steps(job: Job) -> int:
    """Return the job's steps, or the iterations of its loops if it made none."""
    servers = [lead for lead in job.leads if any(phase.kind in HANDLED for phase in lead.phases)]
    if servers:
        # Workers share out the requests, where ranks each make every step.
        steps = sum(server.timeline.samples[-1].steps for server in servers)
    else:
        counts = [stream.progress.steps for stream in job.recording.agents]
        counts += [sample.steps for sample in job.recording.all(Sample)]
        steps = max(counts, default=0)
    if steps:
        return steps

    iterations = 0
    for process in job.leads:
        for phase in process.phases:
            finest = phase.axes[-1]
            if not phase.is_preparation and finest.unit != "second":
                iterations += finest.repetitions
    return iterations


def _late_size(tree: Sequence[TreeSample]) -> int | None:
    """Return the job's median size late in the run: by its steps, or else by time."""
    if not tree:
        return None
    last_step = max(sample.steps for sample in tree)
    # The samples at the very last step are mostly of the job's exit.
    late: Sequence[TreeSample] = [
        sample for sample in tree if _LATE_SHARE * last_step <= sample.steps < last_step
    ]
    if not late:
        late = tree[int(_LATE_SHARE * len(tree)) :]
    return median_low(sample.bytes for sample in late)


def _describe_change(change: str, recording: Recording) -> ChangeRow:
    """Return whether a change that was given with `--try` took effect."""
    attempts = [tried for tried in recording.all(Tried) if tried.change == change]
    for attempt in attempts:
        if attempt.error:
            return ChangeRow(change=change, applied=False, error=attempt.error)
    # The agent records the changes that it makes. Variables and allocators are set before it runs.
    is_variable = "=" in change and changed_call(change) is None
    is_loaded = any(f"lib{change}" in event.malloc for event in recording.all(TensorFlow))
    return ChangeRow(change=change, applied=bool(attempts) or is_variable or is_loaded, error=None)


def _describe_ending(job: Job, ended: Ended | None, exception: str | None) -> str | None:
    """Return a sentence on how the run ended, or None if it ended normally."""
    if ended is None:
        if job.recording.is_growing:
            return "The job is still running. This is the report so far."
        text = "The recording has no end, so tfleak was killed too, or its disk filled up."
        if job.ran_out:
            text += " Memory was at the limit just before."
        return text

    end = _classify_end(ended, exception)
    if end == "oom-killed":
        return "The job ran out of memory, and the kernel killed it."
    if job.is_attached:
        return "The job ended while tfleak watched." if end == "exited" else None
    if ended.limit == "forecast":
        return "tfleak stopped the job, having seen enough."
    cause = _describe_cause_of_end(end, ended, exception)
    if ended.oom_kill and ended.exit_code:
        return f"{cause} While it ran, the kernel killed a process for lack of memory."
    return cause


def _describe_cause_of_end(end: str, ended: Ended, exception: str | None) -> str | None:
    """Return a sentence on what ended the job, or None if it exited successfully."""
    match end:
        case "exception":
            return f"The job stopped with {exception} (exit code {ended.exit_code})."
        case "interrupted":
            return "The job was interrupted."
        case "limit" if ended.limit:
            return f"tfleak stopped the job at --max-{ended.limit}."
        case "limit":
            return "tfleak stopped the job at the limit that it was given."
        case "signal":
            meaning = _SIGNAL_MEANINGS.get(ended.signal or "", "")
            return f"The job was ended by {ended.signal}{meaning}."
        case "exited" if ended.exit_code:
            return f"The job exited with code {ended.exit_code}."
    return None


def describe_cgroup(recording: Recording) -> Cgroup | None:
    """Return the cgroup's sizes when it had the most memory that the kernel cannot reclaim."""
    samples = recording.all(CgroupSample)
    if not samples:
        return None
    peak = max(samples, key=lambda sample: sample.anonymous + sample.shared)
    return Cgroup(anonymous_bytes=peak.anonymous, shared_bytes=peak.shared, file_bytes=peak.files)


def describe_environment(job: Job) -> dict[str, str]:
    """Return the versions, variables and settings that bear on the job's memory."""
    environment: dict[str, str] = {}
    launch = job.recording.launch
    if launch:
        environment["tfleak"] = launch.tfleak_version
        environment["platform"] = launch.platform
        environment.update(launch.environment)
        cpus = launch.usable_cpus or launch.cpus
        if cpus:
            environment["cpus"] = str(cpus)

    main = next((process for process in job.processes if process.tensorflow), None)
    interpreter = main.stream.last(Interpreter) if main else job.recording.last(Interpreter)
    if interpreter:
        environment["python"] = interpreter.version
    if main and main.tensorflow:
        environment["tensorflow"] = main.tensorflow.version
        environment.update((name, value) for name, value in main.settings.items() if name != "rank")
        environment["malloc"] = main.tensorflow.malloc
        environment.update(main.tensorflow.environment)
    for process in job.processes:
        if "keras backend" in process.settings:  # such a job need not import TensorFlow
            for name in ("keras", "keras backend"):
                if name in process.settings:
                    environment.setdefault(name, process.settings[name])
    return environment


def collect_notes(job: Job) -> list[notes.Note]:
    """Return the notes on what could not be measured and why, each only once."""
    recording = job.recording
    found = _gpu_notes(job)
    for recorded in recording.all(Note):
        found.append(notes.RecordedNote(recorded.text, recorded.detail))
    found += _coverage_notes(job)
    for space in job.host_spaces.values():
        found += _process_notes(space)
    damaged = sum(stream.damaged_lines for stream in recording.streams)
    if damaged:
        found.append(notes.DamagedLines(damaged))
    return list(dict.fromkeys(found))


def _gpu_notes(job: Job) -> list[notes.Note]:
    absences = job.recording.all(NoGpu)
    if absences:
        return [notes.NoGpuFound(absence.reason) for absence in absences]
    if job.tree and not job.nvml.gpus:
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


def _process_notes(space: MemorySpace) -> list[notes.Note]:
    """Return the notes on the process whose host memory this is."""
    process = space.process
    found: list[notes.Note] = []
    stall = None if process.lead else describe_earlier_stall(process)
    if stall:
        found.append(notes.Remark(stall))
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
        found.append(notes.UnsizedElements(tuple(unsized[:_MAX_UNSIZED_NAMED])))
    return found + _uncharged_shuffles(space)


def _uncharged_shuffles(space: MemorySpace) -> list[notes.Note]:
    """Return a note on each shuffle whose measured bytes contradict its count of elements."""
    process = space.process
    found: list[notes.Note] = []
    for usage in space.stages.values():
        if usage.node.op not in SHUFFLES or not (usage.counted_elements and usage.element_bytes):
            continue
        needed = usage.counted_elements * usage.element_bytes
        if needed < process.policy.least_leak or usage.peak >= _ALMOST_NOTHING * needed:
            continue
        # A cache, or `from_tensors`, is rightly charged for the elements that it lends.
        upstream = process.topology.upstream(usage.node)
        if not any(node.op in ("Cache", "Tensor") for node in upstream):
            stage = process.mention(usage.node)
            found.append(notes.UnchargedElements(stage, usage.counted_elements, needed, usage.peak))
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
