"""Builds the interpreters with older TensorFlows that the capture tests use.

    older_tensorflow.py VERSION FOLDER

They need older Pythons too, which come from conda-forge.
"""

import asyncio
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
    **{f"2.{n}": ("3.11", "tensorflow-cpu", "numpy<2") for n in range(12, 16)},
    **{f"2.{n}": ("3.12", "tensorflow-cpu") for n in range(16, 20)},
    **{f"2.{n}": ("3.13", "tensorflow-cpu") for n in range(20, 23)},
}


async def install_python(version, folder):
    wanted = [f"python {version}.* *_cpython", "pip"]
    records = await rattler.solve(
        ["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=folder, show_progress=False)


def main(version, folder):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        print(f"TensorFlow {version} has no build for this machine; its tests will be skipped.")
        Path(folder).mkdir(parents=True, exist_ok=True)
        return
    python, name, *pinned = RECIPES[version]
    packages = [f"{name}=={version}.*", *pinned]
    asyncio.run(install_python(python, Path(folder).absolute()))
    subprocess.run([f"{folder}/bin/python", "-m", "pip", "install", "-q", *packages], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
