"""The script that `tfleak attach --inject` runs on a new thread in the job.

The job's threads are stopped while the agent is imported, and the imports go into a copy of
`sys.modules`, since the job may be in the middle of iterating over its own. They begin only when no
import of the job's is under way that could hand the agent a half-made module.

It uses only modules that Python loads as it starts. `inject_prelude.py` has already turned the
garbage collector off.
"""

import _imp
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_HOOKED = ("tensorflow", "tensorflow_core", "keras", "tf_keras", "tfleak")
_MAX_TRIES = 500  # to stop the job between two imports
_SECONDS_BETWEEN_TRIES = 0.1
_WORDS_IN_INTERPRETER_STATE = 2048  # no fewer than come before its pointer to the modules
_bootstrap = sys.modules["_frozen_importlib"]


class _Refusal(Exception):
    """The agent cannot start in this job. The message tells the user why."""


class _Native:
    """Calls C through `_ctypes`, since importing `ctypes` would change `sys.modules`."""

    def __init__(self) -> None:
        self._ctypes = _ctypes = _load_ctypes_extension()
        self.word: Any = type("Word", (_ctypes._SimpleCData,), {"_type_": "P"})
        keeps_gil = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_PYTHONAPI
        fields = {"_flags_": keeps_gil, "_restype_": self.word}
        self._function = type("Function", (_ctypes.CFuncPtr,), fields)

    def function(self, library: "str | None", name: str) -> "Any":
        return self._function(self._ctypes.dlsym(self._ctypes.dlopen(library), name))

    def modules_pointer(self) -> "Any":
        """Return the interpreter's own pointer to `sys.modules`, which C code uses."""
        state = self.function(None, "PyInterpreterState_Main")()
        modules = self.function(None, "PyImport_GetModuleDict")()
        for index in range(_WORDS_IN_INTERPRETER_STATE):
            pointer = self.word.from_address(state + 8 * index)
            if pointer.value == modules:
                return pointer
        raise _Refusal("Its Python is not laid out as expected.")


def _load_ctypes_extension() -> "Any":
    """Return the `_ctypes` module, loading it without the import system if the job has not."""
    if "_ctypes" in sys.modules:
        return sys.modules["_ctypes"]
    if "_ctypes" in sys.builtin_module_names:
        return _create_module(_imp.create_builtin, _bootstrap.BuiltinImporter.find_spec("_ctypes"))
    folders = [path for path in sys.path if isinstance(path, str) and path.endswith("lib-dynload")]
    for folder in (*folders, _STANDARD_LIBRARY + "lib-dynload"):
        for suffix in _imp.extension_suffixes():
            path = os.path.join(folder, "_ctypes" + suffix)
            spec = _bootstrap.ModuleSpec("_ctypes", None, origin=path)
            try:  # to look for the file first would give up the GIL
                return _create_module(_imp.create_dynamic, spec)
            except ImportError:
                continue
    raise _Refusal("Its Python was built without ctypes.")


def _create_module(create: "Any", spec: "Any") -> "Any":
    """Create and run an extension module, and leave it out of `sys.modules`."""
    # Before 3.13 the module adds itself to sys.modules. No other thread can run within one `next`,
    # so none sees it there before it is removed.
    module, _ = next(zip(map(create, [spec]), map(sys.modules.pop, [spec.name], [None])))
    _imp.exec_dynamic(module)
    return module


class _JobThreads:
    """Stops the job's threads, and keeps this thread's objects out of the collector's count."""

    def __init__(self, gc: "Any", collector_was_on: bool, count: int) -> None:
        self._gc = gc
        self._collector_was_on = collector_was_on
        self._count_at_stop = count
        self._added = 0  # by this thread, before the last stop

    def stop_between_imports(self, native: _Native, ledger: str) -> None:
        """Stop the threads and take the import lock, which also keeps a fork waiting."""
        self._keep_gil = native.function(ledger, "tfleak_keep_gil")
        reserve_gil = native.function(ledger, "tfleak_reserve_gil")
        self._keep_gil(0)  # install the hook now, because a thread that is waiting escapes it
        self._let_run(0.001)
        for _ in range(_MAX_TRIES):
            _imp.acquire_lock()
            self._keep_gil(1)
            reserve_gil()
            being_imported = list(vars(_bootstrap)["_module_locks"])
            if _has_python_started() and all(map(_is_unrelated_to_agent, being_imported)):
                return
            self.resume()
            self._let_run(_SECONDS_BETWEEN_TRIES)
        raise _Refusal("It is still importing. Try again when it has begun its work.")

    def collector_count(self) -> int:
        """Return what the collector's count would be without this thread."""
        return self._count_at_stop - self._added

    def resume(self) -> None:
        _imp.release_lock()
        self._keep_gil(0)

    def restore_collector(self) -> None:
        if self._collector_was_on:
            self._collector_was_on = False
            self._gc.enable()

    def _let_run(self, seconds: float) -> None:
        """Sleep with the collector restored, and keep track of what this thread has allocated."""
        gc = self._gc
        self._added += gc.get_count()[0] - self._count_at_stop
        collections = gc.get_count()[1:]
        self.restore_collector()
        time.sleep(seconds)
        self._collector_was_on = gc.isenabled()
        gc.disable()
        self._count_at_stop = gc.get_count()[0]
        if gc.get_count()[1:] != collections:  # the count has begun again
            self._added = 0


def inject(
    job: _JobThreads, package: str, version: str, recording: str, supervisor: int, min_retained: int
) -> None:
    """Start the agent, or else write the reason to a file in the recording."""
    try:
        _check_version(version)
        native = _Native()
        ledger = os.path.join(package, "agent", "ledger", "libtfleak_ledger.so")
        job.stop_between_imports(native, ledger)
        try:
            agent = _import_agent(package, native)
            if agent.is_running():
                raise _Refusal(
                    "Another `tfleak attach --inject` is watching it. End that one first."
                )
            agent.start(recording, supervisor, min_retained, job.collector_count())
        finally:
            job.resume()
    except _Refusal as error:
        _report_failure(recording, str(error))
    except Exception as error:
        _report_failure(recording, f"The agent failed to start: {type(error).__name__}: {error}")
    finally:
        job.restore_collector()


def _earlier_importer() -> "Any":
    """Return the importer that an earlier injection used, or None."""
    # These two names are from private_imports.py, which this script cannot import.
    for finder in sys.meta_path:
        if type(finder).__name__ == "SharedModuleFinder":
            return vars(finder)["tfleak_importer"]
    return None


def _check_version(version: str) -> None:
    importer = _earlier_importer()
    tfleak = sys.modules.get("tfleak") or (importer and importer.modules.get("tfleak"))
    found = getattr(tfleak, "__version__", version)
    if found != version:
        raise _Refusal(f"It has imported tfleak {found}. Attach with that version.")


def _import_agent(package: str, native: _Native) -> "Any":
    """Return `tfleak.agent.injected`, imported into a temporary copy of `sys.modules`."""
    # A thread that is stopped inside `watch()` may hold a lock, and be about to import.
    if "tfleak.integrations.watching" in sys.modules:
        raise _Refusal("It uses `tfleak.watch()` itself. Put that around the code in question.")
    importer = _earlier_importer()
    if importer:
        return importer.modules["tfleak.agent.injected"]
    namespace: dict[str, Any] = {"__name__": "private_imports"}
    with open(os.path.join(package, "agent", "boot", "private_imports.py"), "rb") as file:
        exec(compile(file.read(), "<tfleak>", "exec"), namespace)
    importer = namespace["PrivateImporter"](package)
    pointer = native.modules_pointer()
    jobs_modules = sys.modules
    copy = dict(jobs_modules)
    jobs_address = pointer.value
    try:
        sys.modules, pointer.value = copy, id(copy)
        agent = importer.import_agent("injected")
    finally:
        sys.modules, pointer.value = jobs_modules, jobs_address
    sys.meta_path.insert(0, namespace["SharedModuleFinder"](importer))
    return agent


def _has_python_started() -> bool:
    """Return whether Python has finished starting, so `sys.argv` and `__main__` are the job's."""
    site = getattr(sys.modules.get("site"), "__spec__", None)
    return hasattr(sys, "argv") and not getattr(site, "_initializing", False)


def _is_unrelated_to_agent(name: str) -> bool:
    """Return whether the agent neither uses nor hooks this module, which is being imported.

    Such an import is not waited for, because a job may do all its work inside one.
    """
    file = getattr(sys.modules.get(name), "__file__", None)
    return isinstance(file, str) and not _is_standard(file) and name.split(".")[0] not in _HOOKED


def _is_standard(path: str) -> bool:
    is_installed = "site-packages" in path or "dist-packages" in path
    return (path.startswith(_STANDARD_LIBRARY) or "/lib-dynload/" in path) and not is_installed


def _report_failure(recording: str, text: str) -> None:
    path = os.path.join(recording, "start-failed")
    descriptor = os.open(path + ".partial", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        os.write(descriptor, text.encode("utf-8", "replace"))
    finally:
        os.close(descriptor)
    os.rename(path + ".partial", path)
