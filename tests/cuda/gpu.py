"""Ranks on a GPU, and ranks on the CPU beside them. `make test-cuda` runs these tests."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import ranks

needs_gpu = pytest.mark.skipif(
    os.environ["MINDSPEED_EXT_DEVICE"] != "cuda", reason="needs MINDSPEED_EXT_DEVICE=cuda"
)


def run_ranks(fn, world_size, *args):
    """As in tests.ranks, on however few GPUs there are."""
    return ranks.run_ranks(_sharing_gpus, world_size, fn, *args, timeout=180)


def _sharing_gpus(fn, *args):
    """NCCL refuses two ranks on one GPU unless they are on two hosts, which then use sockets."""
    import torch

    os.environ.update(NCCL_SOCKET_IFNAME=os.environ["GLOO_SOCKET_IFNAME"], NCCL_IB_DISABLE="1")
    if torch.distributed.get_world_size() > torch.cuda.device_count():
        os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
    return fn(*args)


def start_on_cpu(folder, fn, *args):
    """The future result of `fn(*args)` on one CPU rank. A process has one device for good."""
    path = folder / "call.pickle"
    path.write_bytes(pickle.dumps((fn, 1, *args)))

    def run():
        env = os.environ | {"MINDSPEED_EXT_DEVICE": "cpu"}
        command = [sys.executable, "-m", __name__, path]
        subprocess.run(command, env=env, cwd=Path(__file__).parents[2], check=True)
        return pickle.loads(path.read_bytes())

    return ThreadPoolExecutor(1).submit(run)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps(ranks.run_ranks(*pickle.loads(file.read_bytes()))[0]))
