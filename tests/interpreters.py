"""Builds the other interpreters that the capture tests use, with Pythons from conda-forge.

interpreters.py .envs/tf-2.15     has that TensorFlow
interpreters.py .envs/py-3.14     has no packages
interpreters.py .envs/glibc-2.17  has no packages, and runs on that glibc
"""

import asyncio
import os
import platform
import subprocess
import sys
from pathlib import Path

import rattler

_OLD_PROTOBUF = "protobuf<3.21"
# The Python, the distribution, and what its own requirements fail to pin.
RECIPES = {
    "1.15": ("3.7", "tensorflow", _OLD_PROTOBUF),
    "2.0": ("3.7", "tensorflow", _OLD_PROTOBUF),
    "2.1": ("3.7", "tensorflow-cpu", _OLD_PROTOBUF),
    **{f"2.{n}": ("3.8", "tensorflow-cpu", _OLD_PROTOBUF, "numpy<1.20") for n in range(2, 7)},
    **{f"2.{n}": ("3.9", "tensorflow-cpu", _OLD_PROTOBUF, "numpy<1.24") for n in range(7, 12)},
    **{f"2.{n}": ("3.11", "tensorflow-cpu", "numpy<2") for n in range(12, 15)},
    # This one has its GPU code, for the simulated GPU, and LibCST, which `tfleak.watch()` needs.
    "2.15": ("3.11", "tensorflow", "numpy<2", "libcst"),
    **{f"2.{n}": ("3.12", "tensorflow-cpu") for n in range(16, 20)},
    **{f"2.{n}": ("3.13", "tensorflow-cpu") for n in range(20, 23)},
}


async def install_python(version, folder, *others, glibc=None):
    minor = int(version.split(".")[1])
    build = "*_cpython" if minor < 13 else f"*_cp3{minor}"  # not PyPy, and not free-threaded
    wanted = [f"python {version}.* {build}", "pip", *others]
    overrides = rattler.VirtualPackageOverrides(libc=glibc and rattler.Override.string(glibc))
    system = rattler.VirtualPackage.detect(overrides)
    records = await rattler.solve(["conda-forge"], wanted, virtual_packages=system)
    await rattler.install(records, target_prefix=folder, show_progress=False)


def move_to_sysroot(folder):
    python, glibc = folder / "bin/python", folder / "x86_64-conda-linux-gnu/sysroot/lib64"
    python.unlink()
    patchelf = [Path(sys.executable).with_name("patchelf"), "--output", python, "--force-rpath"]
    patchelf += ["--set-interpreter", glibc / "ld-linux-x86-64.so.2"]
    patchelf += ["--set-rpath", f"{glibc}:{folder}/lib"]
    subprocess.run([*patchelf, folder / "bin/python3.11"], check=True)
    python.chmod(0o755)


def main(folder):
    kind, version = folder.name.split("-")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        print(f"{folder.name} is not built on this machine; its tests will be skipped.")
        folder.mkdir(parents=True, exist_ok=True)
    elif kind == "py":
        asyncio.run(install_python(version, folder))
    elif kind == "glibc":
        asyncio.run(install_python("3.11", folder, f"sysroot_linux-64 {version}.*", glibc=version))
        move_to_sysroot(folder)
    else:
        python, name, *pinned = RECIPES[version]
        asyncio.run(install_python(python, folder))
        pip = [folder / "bin/python", "-m", "pip", "install", "-q"]
        subprocess.run([*pip, f"{name}=={version}.*", *pinned], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
    # A thread of rattler's can still call into Python while that shuts down, which aborts it.
    sys.stdout.flush()
    os._exit(0)
