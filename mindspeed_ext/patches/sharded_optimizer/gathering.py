"""Whole gradients and weights from their shards, to look at, leaving training as it was."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext.utils.attrs import swapped


def is_fsdp(model: Any) -> bool:
    return bool(getattr(model.ddp_config, "use_megatron_fsdp", False))


def local(tensors: Iterable[Any]) -> list[Any]:
    """This rank's part of each of FSDP's tensors, and any other as it is."""
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


@contextlib.contextmanager
def whole_gradients(model: Any) -> Iterator[None]:
    """Inside, each parameter's `main_grad` is the reduced gradient, all of it."""
    if not is_fsdp(model):
        if model.ddp_config.use_distributed_optimizer:
            for buffer in _buffers(model):
                _gather(buffer, buffer.grad_data)
        yield
        return
    with _plain_parameters(model) as shards:
        for shard in shards:
            shard.orig_param.main_grad = _joined(shard, shard.grad)
        yield
        for shard in shards:
            shard.orig_param.main_grad = None


@contextlib.contextmanager
def whole_weights(model: Any) -> Iterator[None]:
    """Inside, the parameters are up to date, although the next forward pass is to gather them."""
    deferred = model.ddp_config.overlap_param_gather
    if not is_fsdp(model):
        with _standing_in(dict(_gathered_weights(model)) if deferred else {}):
            yield
        return
    with _plain_parameters(model) as shards:
        values = {shard.orig_param: _joined(shard, shard) for shard in shards if deferred}
        with _standing_in(values):
            yield


@contextlib.contextmanager
def _standing_in(values: dict[Tensor, Tensor]) -> Iterator[None]:
    """The parameters' own memory is left alone: a gather into it may be under way."""
    with contextlib.ExitStack() as stack:
        for param, value in values.items():
            stack.enter_context(swapped(param, data=value.to(param.dtype)))
        yield


def _buffers(model: Any) -> list[Any]:
    return [*model.buffers, *model.expert_parallel_buffers]


def _gather(buffer: Any, flat: Tensor) -> None:
    """Fill `flat`, which is laid out as `buffer` is, with every rank's shard of each bucket."""
    group = buffer.data_parallel_group
    for bucket in buffer.buckets:
        whole = flat.narrow(0, bucket.offset, bucket.grad_data.numel())
        shard = whole.chunk(group.size())[group.rank()].clone()
        torch.distributed.all_gather_into_tensor(whole, shard, group=group)


def _gathered_weights(model: Any) -> Iterator[tuple[Tensor, Tensor]]:
    for buffer in _buffers(model):
        _gather(buffer, flat := buffer.param_data.detach().clone())
        for param, (start, end, _) in buffer.param_index_map.items():
            yield param, flat[start:end].view(param.shape)


@contextlib.contextmanager
def _plain_parameters(model: Any) -> Iterator[list[Any]]:
    """Between passes, FSDP puts its shards in the module. Yields those that are trained."""
    fsdp = model.module
    was_distributed = fsdp.is_param_fsdp_distributed
    fsdp._replace_param_with_raw_if_needed()
    fsdp.is_param_fsdp_distributed = True  # or else its `state_dict` hook would swap them back
    yield [p for _, p in fsdp.param_and_grad_buffer.optimizer_named_parameters if p.requires_grad]
    fsdp.is_param_fsdp_distributed = False
    if was_distributed:
        fsdp._replace_param_with_distributed_if_needed()


def _joined(shard: Any, values: Any) -> Tensor:
    """The whole of `values`, which is split as the FSDP parameter `shard` is."""
    part = values.to_local().detach().flatten()
    whole = part.new_zeros(shard.orig_param.shape)
    whole.view(-1)[shard.megatron_fsdp_slice] = part
    is_expert = not getattr(shard.orig_param, "allreduce", True)
    group = shard.megatron_fsdp_dist_index.get_fsdp_group(is_expert_parallel=is_expert)
    torch.distributed.all_reduce(whole, group=group)
    return whole
