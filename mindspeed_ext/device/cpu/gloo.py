"""gloo in NCCL's place, with the forms of collective that it lacks."""

import os
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext.device.cpu import workers
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()


def _dist(*names: str) -> list[str]:
    """The targets for those of `names` that this torch has."""
    return [f"torch.distributed.{name}" for name in names if hasattr(dist, name)]


def _on_gloo(given: dict[str, Any]) -> dict[str, Any]:
    """Arguments by name, without NCCL's backend, options or device."""
    if any(name in str(given.get("backend")) for name in ("nccl", "hccl")):
        given["backend"] = "gloo"
    if getattr(given.get("pg_options"), "backend", None) != "gloo":
        given["pg_options"] = None
    given.pop("device_id", None)
    return given


_BACKEND = "The CPU's backend is gloo."


@PATCHES.wrap("torch.distributed.init_process_group", reason=_BACKEND)
def init_process_group(original: Call, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    workers.settle_at_fork_and_exit()
    return original(**_on_gloo({**given, "backend": given["backend"] or "gloo"}))


@PATCHES.wrap("torch.distributed.new_group", reason=_BACKEND)
def new_group(original: Call, ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
    # Binding costs more than the call, and Megatron makes tens of thousands, by keyword.
    given = bind(original, (ranks, *args), kwargs).arguments if args else {"ranks": ranks, **kwargs}
    return original(**_on_gloo(given))


def _can_share_a_device() -> bool:
    """Groups that connect on first use would take each other's connections, and hang."""
    lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0"
    return not lazy and dist.is_initialized() and dist.get_backend() == "gloo"


@PATCHES.wrap(
    "torch.distributed.ProcessGroupGloo.__init__",
    reason="Each of Megatron's dozens of groups would have a thread that polls its sockets.",
    when=_can_share_a_device,
)
def on_the_worlds_device(original: Call, *args: Any, **kwargs: Any) -> None:
    world: Any = dist.group.WORLD
    backend = world._get_backend(torch.device("cpu"))
    asked = {name for name, value in kwargs.items() if value is not False}
    if asked == {"timeout"} and isinstance(backend, dist.ProcessGroupGloo):
        shared: Any = backend.options
        options = type(shared)()
        options._devices, options._threads = shared._devices, shared._threads
        options._timeout = kwargs["timeout"]
        kwargs = {"options": options}
    original(*args, **kwargs)


@PATCHES.wrap(
    "torch.distributed.destroy_process_group",
    reason="A worker that is still freeing a collective's tensors deadlocks with its group's end.",
)
def destroy_process_group(original: Call, *args: Any, **kwargs: Any) -> None:
    workers.settle()
    original(*args, **kwargs)


@PATCHES.wrap("torch.distributed.barrier", reason="gloo takes no device ids.")
def barrier(original: Call, *args: Any, device_ids: Any = None, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


@PATCHES.wrap(
    "torch.distributed.isend",
    reason="Pipeline stages swap out a tensor's storage while gloo is still sending from it.",
)
def isend(original: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return original(tensor.detach(), *args, **kwargs)  # gloo holds this alias, and so the storage


@PATCHES.wrap("torch.distributed.all_reduce", reason="In torch 2.7, gloo cannot average.")
def all_reduce(
    original: Call,
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if op == dist.ReduceOp.AVG:
        tensor.detach().div_(dist.get_world_size(group))
        op = dist.ReduceOp.SUM
    return original(tensor, op, group, async_op, *args, **kwargs)


@PATCHES.wrap(
    *_dist("reduce_scatter_tensor", "reduce_scatter_single"),
    reason="gloo aborts on shapes that NCCL takes and, in torch 2.7, sums when asked to average.",
)
def reduce_scatter_tensor(
    original: Call,
    output: torch.Tensor,
    input: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if op == dist.ReduceOp.AVG:
        input, op = input / dist.get_world_size(group), dist.ReduceOp.SUM
    return original(
        output.detach().view(-1), input.detach().reshape(-1), op, group, async_op, *args, **kwargs
    )


@PATCHES.wrap(
    *_dist("all_gather_into_tensor", "all_gather_single"),
    reason="gloo refuses shapes that NCCL takes.",
)
def all_gather_into_tensor(
    original: Call,
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    flat = output_tensor.detach().view(-1), input_tensor.detach().reshape(-1)
    return original(*flat, *args, **kwargs)


def _exchange(
    outputs: list[torch.Tensor],
    inputs: list[torch.Tensor],
    group: Any,
    async_op: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Send `inputs[i]` to rank i and fill `outputs[i]` from it; done when this returns."""
    sizes = [tensor.numel() for tensor in outputs]
    sent = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
    received = sent.new_empty(sum(sizes))
    sent_sizes = [tensor.numel() for tensor in inputs]
    work = dist.all_to_all_single(received, sent, sizes, sent_sizes, group, True, *args, **kwargs)
    work.wait()
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.detach().copy_(part.view(output.shape))
    return work if async_op else None


@PATCHES.wrap("torch.distributed.all_gather", reason="gloo cannot gather uneven parts.")
def all_gather(
    original: Call,
    tensor_list: list[torch.Tensor],
    tensor: torch.Tensor,
    group: Any = None,
    async_op: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if all(part.shape == tensor.shape for part in tensor_list):
        return original(tensor_list, tensor, group, async_op, *args, **kwargs)
    return _exchange(tensor_list, [tensor] * len(tensor_list), group, async_op, *args, **kwargs)


@PATCHES.wrap("torch.distributed.reduce_scatter", reason="In torch 2.7, gloo lacks it.")
def reduce_scatter(
    original: Call,
    output: torch.Tensor,
    input_list: list[torch.Tensor],
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if op != dist.ReduceOp.SUM:
        return original(output, input_list, op, group, async_op, *args, **kwargs)
    parts = output.new_empty(len(input_list), *output.shape)
    work = _exchange(list(parts), input_list, group, async_op, *args, **kwargs)
    output.detach().copy_(parts.sum(0))
    return work


@PATCHES.replace("torch.distributed.all_to_all", reason="In torch 2.7, gloo lacks it.")
def all_to_all(
    output_tensor_list: list[torch.Tensor],
    input_tensor_list: list[torch.Tensor],
    group: Any = None,
    async_op: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return _exchange(output_tensor_list, input_tensor_list, group, async_op, *args, **kwargs)
