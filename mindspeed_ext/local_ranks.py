"""Run a function on several real ranks of this machine, over loopback."""

import contextlib
import faulthandler
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from mindspeed_ext import device

T = TypeVar("T")
#: More modules for the process that ranks are forked from. Missing ones are left out.
PRELOAD: list[str] = []
_to_parent: Connection | None = None


class RankError(RuntimeError):
    """A rank raised, died or did not finish."""


def loopback_environment() -> dict[str, str]:
    """Variables that keep gloo off the network, whatever the host's name resolves to."""
    return {"GLOO_SOCKET_IFNAME": next(n for _, n in socket.if_nameindex() if n.startswith("lo"))}


def two_ranks_if_possible() -> int:
    """Two, unless there is one accelerator, which ranks cannot share."""
    on_cpu = device.current().name == "cpu"
    import torch

    return 2 if on_cpu else min(2, getattr(torch, device.current().name).device_count())


def torchrun(world_size: int) -> list[str]:
    """The start of a torchrun command for this machine alone."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={world_size}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def preloaded() -> list[str]:
    """The modules of the process that ranks are forked from."""
    return ["mindspeed_ext.megatron_adaptor", *PRELOAD, "mindspeed_ext.parity.preload"]


def run_ranks(
    fn: Callable[..., T],
    world_size: int,
    *args: Any,
    timeout: float = 300,
    on_message: Callable[[Any], None] = print,
) -> list[T]:
    """Call `fn(*args)` on each rank of a new world, with the adaptor on; return the results.

    On a CPU, ranks are forked from one process that has imported Megatron, so only the first call
    is slow. That import may start an accelerator's driver, which a fork cannot inherit.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preloaded() if device.current().name == "cpu" else [])
    pipes = [context.Pipe(duplex=False) for _ in range(world_size)]
    with tempfile.TemporaryDirectory() as folder:
        shared = pickle.dumps((fn, args)), Path(folder, "store").as_uri(), dict(os.environ)
        processes = [
            context.Process(target=_rank_main, args=(rank, world_size, sender, *shared))
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for process, (_, sender) in zip(processes, pipes, strict=True):
                process.start()
                sender.close()
            return _collect([receiver for receiver, _ in pipes], timeout, on_message)
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # and the workers that it started
                    process.join()


def send_message(value: Any) -> None:
    """From inside a rank, pass `value` to `run_ranks`' `on_message`."""
    _send("message", value)


def _send(kind: str, value: Any) -> None:
    """Not by plain pickle, where megatron-core 0.19 makes tensors import it in the reader."""
    import torch

    assert _to_parent is not None
    torch.save((kind, value), buffer := io.BytesIO())
    _to_parent.send_bytes(buffer.getbuffer())


def _receive(receiver: Connection) -> Any:
    import torch

    try:
        return torch.load(io.BytesIO(receiver.recv_bytes()), "cpu", weights_only=False)
    except EOFError:
        return "failure", "it died"


def _collect(
    receivers: list[Connection], timeout: float, on_message: Callable[[Any], None]
) -> list[Any]:
    results: dict[int, Any] = {}
    while waiting := [rank for rank in range(len(receivers)) if rank not in results]:
        ready = wait([receivers[rank] for rank in waiting], timeout)
        if not ready:
            raise RankError(f"ranks {waiting} were silent for {timeout} s")
        for rank in (rank for rank in waiting if receivers[rank] in ready):
            kind, value = _receive(receivers[rank])
            if kind == "failure":
                raise RankError(f"rank {rank}: {value}")
            if kind == "message":
                on_message(value)
            else:
                results[rank] = value
    return [results[rank] for rank in range(len(receivers))]


def _rank_main(
    rank: int, world_size: int, sender: Connection, call: bytes, store: str, env: dict[str, str]
) -> None:
    global _to_parent
    _to_parent = sender
    os.register_at_fork(after_in_child=sender.close)  # or a child would hide this rank's death
    os.setpgid(0, 0)
    faulthandler.enable()
    (watch := threading.Thread(target=_end_with_parent, daemon=True)).start()
    try:
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
        os.environ.update(env, **place, **loopback_environment())
        _join_world(rank, world_size, store)
        fn, args = pickle.loads(call)
        result = fn(*args)
        sys.stdout.flush()
        _send("result", result)
    except BaseException:
        _send("failure", traceback.format_exc())
    watch.join()  # peers may still be reading from this rank, so the parent ends it


def _end_with_parent() -> None:
    """A parent that is killed cannot end its ranks, which may be waiting in a collective."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _join_world(rank: int, world_size: int, store: str) -> None:
    from mindspeed_ext import megatron_adaptor  # noqa: F401

    # isort: split
    import torch

    torch.set_num_threads(1)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = device.current().backend
    torch.distributed.init_process_group(backend, store, rank=rank, world_size=world_size)
