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

RECIPES = {
    "1.15": ("3.7", ["tensorflow==1.15.5", "protobuf<3.21"]),
    "2.15": ("3.11", ["tensorflow-cpu==2.15.1"]),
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
    python, packages = RECIPES[version]
    asyncio.run(install_python(python, Path(folder).absolute()))
    subprocess.run([f"{folder}/bin/python", "-m", "pip", "install", "-q", *packages], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
