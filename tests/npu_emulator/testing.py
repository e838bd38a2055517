"""Run test code on emulated NPUs. All of it skips where the venv has no torch_npu wheel.

    @on_npu                          # the body runs in a process that has imported torch_npu
    def test_something(): ...

    @with_npu_ranks                  # the ranks that the body starts are emulated ones
    def test_a_job(): ...

    call(fn, *args)                  # as `on_npu`, for a module-level function; values are pickled
    launch(fn, *args)                # and for one that starts ranks
    run_ranks(fn, world_size, *args) # as in tests.ranks: the adaptor is on, and a world is made
    python("-c", code)               # a new interpreter, for what happens at import
    torchrun(2, script, *args)       # the command line

All but the last two fork a preloaded process, so they are cheap and share no state.
"""

import atexit
import functools
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile

import pytest

from tests import ranks
from tests.npu_emulator import host, pickling
from tests.ranks import RankError

needs_wheel = pytest.mark.skipif(not host.has_wheel(), reason="the venv has no torch_npu wheel")


@functools.cache
def _folder():
    folder, owner = tempfile.mkdtemp(prefix="npu-emulator-"), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder))  # not in a fork
    return folder


def _environment(**options):
    if not host.has_wheel():
        pytest.skip(needs_wheel.kwargs["reason"])
    return host.environment(_folder(), **options)


def python(*arguments, **options):
    """The CompletedProcess of `python *arguments`. `options` are `host.environment`'s."""
    command, env = [sys.executable, *map(str, arguments)], _environment(**options)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def torchrun(world_size, *command):
    """The CompletedProcess of a job, with all its output in `stdout`."""
    _environment()
    launcher = [sys.executable, "-m", "tests.npu_emulator", f"--nproc-per-node={world_size}"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run([*launcher, *map(str, command)], cwd=host.ROOT, timeout=600, **output)


@functools.cache
def _server():
    env = _environment()
    ours, theirs = multiprocessing.Pipe()
    options = ["-u", "-W", "ignore::SyntaxWarning", "-m", "tests.npu_emulator.server"]
    command = [sys.executable, *options, str(theirs.fileno())]
    with theirs:
        process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()])
    atexit.register(process.wait)
    atexit.register(process.kill)
    return ours


def _ask(way, *request):
    # Not `send`, which would pass tensors as shared memory.
    _server().send_bytes(pickle.dumps((way, pickling.dumps(request))))
    return pickle.loads(_server().recv_bytes())


def call(fn, *args, **kwargs):
    succeeded, value = _ask("call", fn.__module__, fn.__name__, args, kwargs)
    if not succeeded:
        pytest.fail(f"{fn.__name__} failed on the emulated NPU:\n{value}", pytrace=False)
    return value


def launch(fn, *args, **kwargs):
    succeeded, value = _ask("ranks", fn.__module__, fn.__name__, args, kwargs)
    if not succeeded:
        raise RankError(value.rpartition("RankError: ")[2])
    return value


def run_ranks(fn, world_size, *args, timeout=120):
    return launch(ranks.run_ranks, fn, world_size, *args, timeout=timeout)


def _remote(way, test):
    @functools.wraps(test)
    def remote(*args, **kwargs):
        way(test, *args, **kwargs)

    remote.npu_body = test
    return remote


on_npu = functools.partial(_remote, call)
with_npu_ranks = functools.partial(_remote, launch)
