"""Imports the agent without changing what the job's own imports find.

The agent gets its own copy of each standard module that it uses, with few exceptions. The copies
are left out of `sys.modules`, so a job's `ast.py` or `token.py` is found as usual, and the agent
never finds such a file in place of the standard one. Everything is imported at once. Afterwards, an
`import` statement in one of these modules only looks in the agent's own table.

This file is loaded by its path, and imports only what Python has loaded when it starts.
"""

import _imp
import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_bootstrap = sys.modules["_frozen_importlib"]
_PathFinder = sys.modules["_frozen_importlib_external"].PathFinder
_ModuleType = type(sys)
# Other standard modules import these inside their functions, as `Counter.most_common` does.
_IMPORTED_LATE = ("heapq", "warnings")
# If the job has these, the agent uses them too. Python loads most of them as it starts, and to run
# `ctypes` or `warnings` a second time would reset state of the job's.
_NOT_COPIED = (
    "_collections_abc", "_py_warnings", "abc", "codecs", "ctypes", "encodings", "genericpath",
    "importlib", "io", "ntpath", "os", "posixpath", "stat", "warnings",
)  # fmt: skip


class PrivateImporter:
    """A finder, first in `sys.meta_path` for as long as the agent is being imported."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._folders = standard_folders()
        self._is_importing = False
        self._builtins = {**vars(builtins), "__import__": self._import}
        self.modules: dict[str, Any] = {}

    def import_agent(self, name: str) -> "Any":
        """Import `tfleak.agent.NAME`, and leave `sys.modules` with the entries that it had.

        `sys.modules` changes during the import, so no other thread may run.
        """
        jobs_modules = dict(sys.modules)
        try:
            for hidden in self._names_to_hide():
                del sys.modules[hidden]
            usable = set(sys.modules)
            sys.meta_path.insert(0, self)
            self._is_importing = True
            for late in _IMPORTED_LATE:
                _bootstrap.__import__(late)
            _bootstrap.__import__("tfleak.agent." + name)
            for imported, module in sys.modules.items():
                if imported not in usable or _is_standard(module, self._folders):
                    self.modules[imported] = module
            return sys.modules["tfleak.agent." + name]
        finally:
            if self._is_importing:
                sys.meta_path.remove(self)
            self._is_importing = False
            for added in set(sys.modules).difference(jobs_modules):
                del sys.modules[added]
            sys.modules.update(jobs_modules)

    def shared_modules(self) -> "dict[str, Any]":
        """Return the modules of which the job must get the agent's copy, if it imports them.

        Built-in modules have state, such as the list of `atexit`, and no file can shadow them.
        `tfleak.step()` and `tfleak.watch()` must find the agent that is running.
        """
        return {
            name: module
            for name, module in self.modules.items()
            if name in sys.builtin_module_names
            or name.split(".")[:2] in (["tfleak"], ["tfleak", "agent"])
        }

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        """Find a module in tfleak or the standard library, and never in the job's folders."""
        if name == "tfleak":
            # By location: this Python may have no tfleak, and must not gain its site-packages.
            path = [os.path.dirname(self._package)]
        spec = (
            _bootstrap.BuiltinImporter.find_spec(name)
            or _bootstrap.FrozenImporter.find_spec(name)
            or _PathFinder.find_spec(name, path or self._folders)
        )
        if spec is None:  # the finders after this one would look in the job's folders
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if spec.origin == "frozen" or str(spec.origin).endswith((".py", ".pyc")):
            spec.loader = _Loader(spec.loader, self._builtins, self._package)
        return spec

    def _names_to_hide(self) -> "list[str]":
        """Return the standard names in `sys.modules` of which the agent needs its own copies."""
        standard: set[str] = set()
        for folder in filter(os.path.isdir, self._folders):
            standard.update(entry.partition(".")[0] for entry in os.listdir(folder))
        names = []
        for name, module in sys.modules.items():
            package = str(name).partition(".")[0]
            if package not in standard or name in sys.builtin_module_names:
                continue
            is_jobs_own = not _is_standard(module, self._folders)  # its file, or its mock
            if is_jobs_own or not (package in _NOT_COPIED or _is_extension(module)):
                names.append(name)
        return names

    def _import(
        self,
        name: str,
        globals: "Any" = None,
        locals: "Any" = None,
        fromlist: "Any" = (),
        level: int = 0,
    ) -> "Any":
        """Stand in for `__import__` in the agent's modules."""
        if self._is_importing:
            return _bootstrap.__import__(name, globals, locals, fromlist, level)
        if fromlist is not None and not fromlist:
            # No import statement passes this. C code does, and then reads `sys.modules` itself.
            return builtins.__import__(name, globals, locals, fromlist, level)
        if level:
            name = _bootstrap._resolve_name(name, globals["__package__"], level)
        if name not in self.modules:
            raise ModuleNotFoundError(f"{name} was not imported as the agent started", name=name)
        return self.modules[name if fromlist else name.partition(".")[0]]


class _Loader:
    """Runs a module with the agent's own builtins."""

    def __init__(self, loader: "Any", own_builtins: "dict[str, Any]", package: str) -> None:
        self._loader = loader
        self._builtins = own_builtins
        self._package = package

    def create_module(self, spec: "Any") -> "Any":
        return self._loader.create_module(spec)

    def exec_module(self, module: "Any") -> None:
        """Run a module's code with the agent's `__import__`, and hide its file from coverage."""
        spec = module.__spec__
        spec.loader = module.__loader__ = self._loader
        module.__builtins__ = self._builtins
        code = self._loader.get_code(spec.name)
        if spec.name.partition(".")[0] == "tfleak":
            # Coverage and `trace` leave out code that seems to come from no file.
            vars(_imp)["_fix_co_filename"](code, "<tfleak>" + spec.origin[len(self._package) :])
            if spec.name == "tfleak":
                module.__builtins__ = vars(builtins)  # what `watch()` imports is the job's
            else:
                del module.__file__
        exec(code, vars(module))


class SharedModuleFinder:
    """Gives the job the shared modules of an agent that could not put them in `sys.modules`."""

    def __init__(self, importer: PrivateImporter) -> None:
        # A later injection finds the importer by this name and this class's. See inject.py.
        self.tfleak_importer = importer
        self._modules = importer.shared_modules()

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        if name not in self._modules:
            return None
        original = self._modules[name].__spec__
        spec = _bootstrap.ModuleSpec(name, self, origin=original.origin, loader_state=original)
        spec.submodule_search_locations = original.submodule_search_locations
        return spec

    def create_module(self, spec: "Any") -> "Any":
        return self._modules[spec.name]

    def exec_module(self, module: "Any") -> None:
        """Restore the spec that the import has replaced. The module has run already."""
        module.__spec__ = module.__spec__.loader_state


def standard_folders() -> "list[str]":
    """Return the folders of the standard library, and of its extension modules."""
    # In an old virtualenv, `os.py` is a link from a folder that has only a few modules.
    library = [os.path.dirname(os.__file__), os.path.dirname(os.path.realpath(os.__file__))]
    extensions = [
        entry
        for entry in sys.path
        if isinstance(entry, str) and os.path.basename(entry) in ("lib-dynload", "DLLs")
    ]
    return list(dict.fromkeys([*library, *extensions, os.path.join(library[0], "lib-dynload")]))


def _is_standard(module: "Any", folders: "list[str]") -> bool:
    if not issubclass(type(module), _ModuleType):
        return False
    file = _file_of(module)
    if "site-packages" in file or "dist-packages" in file:
        return False
    return not file or any(file.startswith(folder + os.sep) for folder in folders)


def _is_extension(module: "Any") -> bool:
    return _file_of(module).endswith(tuple(_imp.extension_suffixes()))


def _file_of(module: "Any") -> str:
    """Return a module's file, or an empty string, without waking a lazy module."""
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else ""
