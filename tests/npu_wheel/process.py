"""Start processes that see the torch_npu wheel and the stub CANN libraries."""

import atexit
import functools
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.npu_wheel import stubs

WHEEL = Path(sys.prefix) / "torch_npu_wheel"
ROOT = Path(__file__).parents[2]
CHOOSERS = ("MINDSPEED_EXT_DEVICE", "TORCH_DEVICE_BACKEND_AUTOLOAD")


@functools.cache
def _stub_folder():
    folder = tempfile.TemporaryDirectory(prefix="cann-stubs-")
    atexit.register(folder.cleanup)
    stubs.build(WHEEL, Path(folder.name))
    return folder.name


def environment(*, cann=True, npus=0, **variables):
    """The environment of a host with torch_npu installed.

    `cann=False` leaves the stub libraries out; `npus` is how many devices they report.
    The variables that choose the device are unset, unless they are among `variables`.
    """
    if not (WHEEL / "torch_npu").is_dir():
        pytest.skip(f"no torch_npu wheel is unpacked in {WHEEL}")
    env = {name: value for name, value in os.environ.items() if name not in CHOOSERS}
    env.update(OMP_NUM_THREADS="1", STUB_NPU_COUNT=str(npus))
    env["PYTORCH_NO_NPU_MEMORY_CACHING"] = "1"  # so that every new NPU tensor holds zeros
    _prepend(env, "PYTHONPATH", str(WHEEL), str(ROOT))
    if cann:
        _prepend(env, "LD_LIBRARY_PATH", _stub_folder())
    return env | variables


def _prepend(env, name, *folders):
    env[name] = os.pathsep.join(filter(None, [*folders, env.get(name)]))


def python(*arguments, **host):
    """Run a fresh `python *arguments` in `environment(**host)`; return the CompletedProcess."""
    command = [sys.executable, *map(str, arguments)]
    env = environment(**host)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


@functools.cache
def _server(npus):
    # With no NPU, only an explicit choice of the CPU lets mindspeed_ext select a device.
    env = environment(npus=npus, MINDSPEED_EXT_DEVICE="npu" if npus else "cpu")
    ours, theirs = multiprocessing.Pipe()
    options = ["-u", "-W", "ignore::SyntaxWarning", "-m", "tests.npu_wheel.server"]
    command = [sys.executable, *options, str(theirs.fileno())]
    with theirs:
        process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()])
    atexit.register(process.wait)
    atexit.register(process.kill)
    return ours


def call(fn, *args, npus=0, **kwargs):
    """Return `fn(*args, **kwargs)`, run in a new process that has imported torch_npu.

    With `npus=1` the stubs report a device, and mindspeed_ext selects it instead of the CPU.
    """
    server = _server(npus)
    # Not `send`, which would pass tensors as shared memory.
    server.send_bytes(pickle.dumps((fn.__module__, fn.__name__, args, kwargs)))
    succeeded, value = server.recv()
    if not succeeded:
        pytest.fail(f"{fn.__name__} failed with torch_npu:\n{value}", pytrace=False)
    return value


def with_torch_npu(test=None, *, npus=0):
    """Decorate a module-level test so that its body runs through `call`."""
    if test is None:
        return functools.partial(with_torch_npu, npus=npus)

    @functools.wraps(test)
    def remote(*args, **kwargs):
        call(test, *args, npus=npus, **kwargs)

    remote.npu_body = test
    return remote
