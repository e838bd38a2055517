"""Layers that take the place of Megatron's, with the same parameter names and initial values.

Only weight matrices are cut. Every rank keeps biases and gains whole and uses its part of them,
so Megatron checkpoints them, and counts them in the gradient norm, as it does any replica.
"""

from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups.groups import GroupInfo
from mindspeed_ext.tensor_parallel_2d import matmul, norm, tiles
from mindspeed_ext.tensor_parallel_2d.transfers import all_gather_async

Move = tuple[tiles.Tiling | None, tiles.Tiling | None]


def sum_over_tp(parameter: Tensor) -> None:
    """Mark a whole copy of which each rank computes only a share of the gradient."""
    vars(parameter)["sequence_parallel"] = True


def _own(x: Tensor, comm: GroupInfo, halves: int = 1) -> Tensor:
    """This rank's part of the first dimension, of each half if there is a gate."""
    return x.unflatten(0, (halves, comm.size, -1))[:, comm.index].flatten(0, 1)


def _whole(shard: Tensor, tp: GroupInfo, halves: int) -> Tensor:
    """The inverse of `_own`. Weights may still be on the CPU, or have no values yet."""
    shard = shard.detach()
    if shard.is_meta:
        return shard.new_empty(len(shard) * tp.size, *shard.shape[1:])
    shards = all_gather_async(shard.to(torch.cuda.current_device()), tp)().to(shard.device)
    return shards.unflatten(0, (tp.size, halves, -1)).transpose(0, 1).flatten(0, 2)


def _parameter(data: Tensor, like: Tensor, **marks: Any) -> nn.Parameter:
    parameter = nn.Parameter(data.clone(memory_format=torch.contiguous_format), like.requires_grad)
    vars(parameter).update(vars(like), **marks)
    return parameter


class Linear(nn.Module):
    """A column- or row-parallel layer, cut as `cut` says.

    halves: 2 if its outputs are a gate and what that gates.
    before, after: moves of its input and its output among the TP ranks.
    """

    bias: Tensor | None

    def __init__(
        self,
        stock: Any,
        tp: GroupInfo,
        cut: matmul.WeightGrid,
        halves: int = 1,
        before: Move | None = None,
        after: Move | None = None,
    ) -> None:
        super().__init__()
        if type(stock) not in (ColumnParallelLinear, RowParallelLinear):
            raise ConfigError(
                f"--tp-2d and --use-nd-matmul need Megatron's local linear layers "
                f"(--transformer-impl local), not {type(stock).__name__}."
            )
        self.tp, self.cut, self.halves, self.before, self.after = tp, cut, halves, before, after
        self.config, self.skip_bias_add = stock.config, stock.skip_bias_add
        self.input_size, self.output_size = stock.input_size, stock.output_size
        by_column, bias = type(stock) is ColumnParallelLinear, stock.bias
        weight = _whole(stock.weight, tp, halves) if by_column else _whole(stock.weight.T, tp, 1).T
        tile = _own(_own(weight, cut.outputs, halves).T, cut.inputs).T
        self.weight = _parameter(tile, stock.weight, tensor_model_parallel=True)
        if bias is not None and by_column:
            whole = {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 1}
            bias = _parameter(_whole(bias, tp, halves), bias, **whole)
        self.register_parameter("bias", bias)
        if bias is not None and not after:
            sum_over_tp(bias)
        self._register_load_state_dict_pre_hook(_without_extra_state)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        x = tiles.move(x, self.tp, *self.before) if self.before else x
        x, bias = matmul.linear(x, self.weight, self.cut), self.bias
        if self.after:
            x = tiles.move(x, self.tp, *self.after)
        elif bias is not None:
            bias = _own(bias, self.cut.outputs, self.halves)
        return (x, bias) if self.skip_bias_add or bias is None else (x + bias, None)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> Any:
        held = self.state_dict(prefix="", keep_vars=True)
        state = make_sharded_tensors_for_checkpoint(held, prefix, {"weight": 0}, sharded_offsets)
        key, leading = f"{prefix}weight", len(sharded_offsets)
        comms = enumerate((self.cut.outputs, self.cut.inputs), leading)
        state[key] = ShardedTensor.from_rank_offsets(
            key,
            self.weight,
            *sharded_offsets,
            *((axis, comm.index, comm.size) for axis, comm in comms),
            replica_id=state[key].replica_id,
            prepend_axis_num=leading,
        )
        return state

    def get_extra_state(self) -> None:
        """Megatron's layers keep this empty entry in checkpoints."""

    def set_extra_state(self, state: Any) -> None:
        """It holds nothing."""


def _without_extra_state(state: dict[str, Any], prefix: str, *args: Any) -> None:
    state.setdefault(f"{prefix}_extra_state")


class Norm(nn.Module):
    """A LayerNorm or RMSNorm whose input has its features cut among `comm`."""

    bias: Tensor | None
    returns_residual = False

    def __init__(self, stock: Any, config: Any, comm: GroupInfo) -> None:
        super().__init__()
        self.comm, self.eps = comm, stock.eps
        self.centered = config.normalization == "LayerNorm"
        self.zero_centered = config.layernorm_zero_centered_gamma
        self.weight = stock.weight
        self.register_parameter("bias", getattr(stock, "bias", None))

    def forward(self, x: Tensor) -> Tensor:
        gain = _own(self.weight, self.comm)
        gain = gain + 1 if self.zero_centered else gain
        x = norm.normalize(x.to(gain.dtype), gain, self.comm, self.eps, self.centered)
        return x if self.bias is None else x + _own(self.bias, self.comm)
