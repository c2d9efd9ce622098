"""Builds the native libraries, and puts scenarios/ in the wheel. The rest is in pyproject.toml.

CC                      the compiler
TFLEAK_STRICT_BUILD=1   a warning is an error, and an error fails the install
"""

import os
import shlex
import subprocess
import sysconfig
from collections import defaultdict
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

NATIVE = "tfleak/native"
PLATFORM = sysconfig.get_platform()  # or _PYTHON_HOST_PLATFORM, to cross-compile
IS_STRICT = os.environ.get("TFLEAK_STRICT_BUILD") == "1"

# The job may run on an older system and processor than the one that builds. So a library takes
# neither Python's flags nor CFLAGS, and these undo what a distribution's compiler adds by default.
PORTABLE = ["-U_FORTIFY_SOURCE", "-fno-stack-protector"]
PLAIN_RELOCATIONS = "-Wl,-z,nopack-relative-relocs"  # a linker that refuses it never packs them
PROCESSORS = {
    "linux-x86_64": ["-march=x86-64"],
    "linux-aarch64": ["-march=armv8-a", "-Wl,-z,max-page-size=65536"],
}
WARNINGS = ["-Wall", "-Wextra", *(["-Werror", "-Wl,-z,defs"] if IS_STRICT else [])]

ledger = Extension(
    "tfleak.agent.ledger.libtfleak_ledger",
    sources=sorted(glob(f"{NATIVE}/*.c")),
    extra_compile_args=[
        *("-D_GNU_SOURCE", "-DNDEBUG", "-std=gnu11", "-O2", "-fwrapv", "-fvisibility=hidden"),
        *("-fno-strict-aliasing", "-fno-builtin-malloc", "-fexceptions"),
        "-Wl,-z,now",  # a missing function shows when it is loaded, and not in mid-job
    ],
    optional=not IS_STRICT,  # without it tfleak runs on arithmetic, and every report says so
)
stub = Extension(
    "tfleak.supervisor.injection.libtfleak_stub",
    sources=["tfleak/supervisor/injection/x86_64.c"],
    optional=not IS_STRICT,
)
LIBRARIES = {"linux-x86_64": [ledger, stub], "linux-aarch64": [ledger]}


def link_library(path: Path, *arguments: str | Path, quiet: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = ["-shared", "-fPIC", "-nostdlib", *PORTABLE, *PROCESSORS[PLATFORM]]
    try:
        subprocess.run(
            [*compiler, *flags, *arguments, "-o", path], check=True, capture_output=quiet
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(error) from error


def accepted(flag: str, folder: Path) -> list[str]:
    try:
        link_library(
            folder / "trial.so", "-Wl,--fatal-warnings", flag, "-xc", os.devnull, quiet=True
        )
    except CompileError:
        return []
    return [flag]


def outline_old_glibc(folder: Path) -> list[Path]:
    """Libraries with the names and versions in glibc.txt and no code, to link against."""
    exports: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for line in Path(NATIVE, "glibc.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            library, version, *names = line.split()
            exports[library]["2.17" if PLATFORM == "linux-aarch64" else version] += names
    folder.mkdir(parents=True, exist_ok=True)
    source, script = folder / "outline.c", folder / "outline.map"
    for library, versions in exports.items():
        source.write_text("".join(f"void {n}() {{}}\n" for v in versions for n in versions[v]))
        script.write_text("".join(f"GLIBC_{v} {{{';'.join(versions[v])};}};\n" for v in versions))
        naming = f"-Wl,-soname={library}", f"-Wl,--version-script={script}"
        link_library(folder / library, "-w", "-fno-builtin", source, *naming)
    return [folder / library for library in exports]


class BuildPlainLibrary(build_ext):
    """Neither is a Python module: one file serves every interpreter."""

    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"

    def build_extension(self, ext: Extension) -> None:
        path = Path(self.get_ext_fullpath(ext.name))
        path.unlink(missing_ok=True)  # or a failed build would ship the last one's
        folder = Path(self.build_temp)
        glibc = outline_old_glibc(folder) if ext is ledger else []
        flags = [*WARNINGS, *accepted(PLAIN_RELOCATIONS, folder), *ext.extra_compile_args]
        link_library(path, *flags, *ext.sources, "-lgcc", *glibc)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[*find_packages(include=["tfleak*"]), "tfleak._scenarios"],
    package_dir={"tfleak._scenarios": "scenarios"},
    package_data={
        "tfleak": ["py.typed", "**/templates/*"],
        "tfleak.agent": ["boot/*.py"],
        "tfleak._scenarios": ["*/*.py"],
    },
    include_package_data=False,
    ext_modules=LIBRARIES.get(PLATFORM, []),
    cmdclass={"build_ext": BuildPlainLibrary, "bdist_wheel": WheelForAnyPython},
)
