"""The environment of a host with torch_npu installed and emulated NPUs."""

import os
import sys
from pathlib import Path

from mindspeed_ext.local_ranks import loopback_environment
from tests.npu_emulator import cann

WHEEL = Path(sys.prefix) / "torch_npu_wheel"
ROOT = Path(__file__).parents[2]
_CHOOSERS = ("MINDSPEED_EXT_DEVICE", "TORCH_DEVICE_BACKEND_AUTOLOAD")


def has_wheel():
    return (WHEEL / "torch_npu").is_dir()


def environment(folder, *, with_cann=True, npus=8, **variables):
    """Ranks meet in `folder`. `with_cann=False` leaves out the libraries that torch_npu needs.

    The variables that choose the device are unset, unless they are among `variables`.
    """
    env = {name: value for name, value in os.environ.items() if name not in _CHOOSERS}
    env.update(loopback_environment(), NPU_EMULATOR_DEVICES=str(npus), NPU_EMULATOR_FOLDER=folder)
    env.update(OMP_NUM_THREADS="1", TASK_QUEUE_ENABLE="0")  # kernels start in the calling thread
    env.update(PYTHONFAULTHANDLER="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    _prepend(env, "PYTHONPATH", WHEEL, ROOT)
    if with_cann:
        _prepend(env, "PYTHONPATH", Path(__file__).with_name("site"))
        _prepend(env, "LD_LIBRARY_PATH", cann.libraries(WHEEL))
    return env | variables


def _prepend(env, name, *folders):
    env[name] = os.pathsep.join(filter(None, [*map(str, folders), env.get(name)]))
