"""A simulated GPU, on which TensorFlow's own wheel runs its real GPU code.

Placement, pools, sizes and lifetimes are TensorFlow's. Kernels do nothing, so values are wrong.

The libraries build themselves in build/ at their first use. The defaults are those of a large
machine: a card of 80 GiB, a cuDNN workspace, and a container's process ids. A test with many cards
should turn memory growth on, and one that must fill a pool should pass `mib`. Further settings:

    SIMULATED_GPU_FASTEST_LAST=1   CUDA counts the cards in the other order than NVML
    SIMULATED_GPU_WORKSPACE_MIB=N  the workspace of cuDNN's faster algorithm; 512 by default
    SIMULATED_GPU_CONTAINER=0      NVML gives the job's own process ids, and so its share of a card

It has not been compared with hardware, and differs from it in these known ways:

- Shapes that depend on values, as with `where`, are wrong. Copies above 16 MiB arrive as zeros.
- Streams finish at once, so nothing waits in a queue to be freed.
- cuDNN's workspace, a context's size and the steps of CUDA's own pool are invented.
- There are no CUDA graphs, cuDNN RNNs or NCCL. Give `MirroredStrategy` the argument
  `cross_device_ops=tf.distribute.ReductionToOneDevice()`.
- A CUDA call that native/ lacks succeeds and does nothing. `LD_DEBUG=bindings` lists the calls.

tests/supervisor/stand_in_nvml.c has the machines that this cannot show, such as MIG or a lost GPU.
"""

import atexit
import os
import shutil
import sys
import tempfile

from simulated_gpu.building import built_for
from simulated_gpu.wheels import compiler_folder, wheel_of

CARD_MIB = 80 * 1024  # TensorFlow's index of a pool this large takes 2.4 GiB of RAM
FOR_A_POOL_OF_1_GIB = 2660  # MiB. A context takes 100, and TensorFlow leaves 1536 alone


def environment(python=sys.executable, *, cards=1, mib=CARD_MIB):
    """The variables to add to a job of that interpreter. Jobs that are given the same ones share
    the cards, which last until this process ends."""
    wheel = wheel_of(python)
    libraries = [str(built_for(wheel)), os.environ.get("LD_LIBRARY_PATH")]
    state = tempfile.mkdtemp(prefix="simulated-gpu-")
    atexit.register(shutil.rmtree, state, ignore_errors=True)
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        "SIMULATED_GPU_CARDS": str(cards),
        "SIMULATED_GPU_MIB": str(mib),
        "SIMULATED_GPU_STATE": state,
        "XLA_FLAGS": _xla_flags(wheel),
    }


def _xla_flags(wheel):
    # XLA compiles for real. Its autotuning would compare results, and there are none.
    flags = f"--xla_gpu_cuda_data_dir={compiler_folder()} --xla_gpu_autotune_level=0"
    if wheel.version >= (2, 16):
        return f"{flags} --xla_gpu_enable_command_buffer="  # no CUDA graphs
    return f"{flags} --xla_gpu_force_compilation_parallelism=1"  # the driver cannot link
