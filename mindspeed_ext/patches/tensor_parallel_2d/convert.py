"""Put our layers in a block or an MLP that Megatron has just built."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.process_groups import extra
from mindspeed_ext.patches.tensor_parallel_2d.modules import Linear, Norm, sum_over_tp
from mindspeed_ext.process_groups.groups import GroupInfo
from mindspeed_ext.process_groups.layout import Layout
from mindspeed_ext.tensor_parallel_2d.matmul import WeightGrid
from mindspeed_ext.tensor_parallel_2d.tiles import Tiling

_NORMS = ("LayerNorm", "RMSNorm", "FusedLayerNorm")


def tp_comm() -> GroupInfo:
    return extra.info_of(parallel_state.get_tensor_model_parallel_group())


def _halves(mlp: Any) -> int:
    return 2 if mlp.config.gated_linear_unit else 1


def _tilings(cut: WeightGrid) -> tuple[Tiling, Tiling]:
    """Of a linear layer's input, and of its output."""
    rows, columns = cut.outputs.size, cut.inputs.size
    return Tiling(rows, columns), Tiling(columns, rows, rows_first=False)


def to_nd(mlp: Any) -> None:
    """Its input and output stay as ordinary TP has them."""
    comm = partial(extra.comm, needs="--use-nd-matmul")
    first, second = (WeightGrid(comm(f"nd{n}_dim1"), comm(f"nd{n}_dim2")) for n in (1, 2))
    (into_first, from_first), (into_second, from_second) = _tilings(first), _tilings(second)
    tp = tp_comm()
    outside = Tiling(tp.size, 1) if mlp.config.sequence_parallel else None
    mlp.linear_fc1 = Linear(mlp.linear_fc1, tp, first, _halves(mlp), (outside, into_first))
    mlp.linear_fc2 = Linear(
        mlp.linear_fc2, tp, second, before=(from_first, into_second), after=(from_second, outside)
    )


def to_2d(block: Any, layout: Layout) -> None:
    """Between its linear layers, tokens are cut among tp-x and the hidden size among tp-y."""
    x = extra.comm("nd1_dim1", "--tp-2d", overlap_group="ag_x_sd_rcv_overlap")
    y = extra.comm("nd1_dim2", "--tp-2d", overlap_group="ag_y_sd_rcv_overlap")
    widen, narrow = (
        WeightGrid(x, y, *layout.tensor.overlaps),
        WeightGrid(y, x, *layout.tensor.overlaps),
    )
    tp = tp_comm()
    for layer in block.layers:
        _require_plain(layer)
        attention, mlp = layer.self_attention, layer.mlp
        attention.linear_qkv = Linear(attention.linear_qkv, tp, widen)
        attention.linear_proj = Linear(attention.linear_proj, tp, narrow)
        mlp.linear_fc1 = Linear(mlp.linear_fc1, tp, widen, _halves(mlp))
        mlp.linear_fc2 = Linear(mlp.linear_fc2, tp, narrow)
        _share_heads(attention, x.size)
        if y.size > 1 and isinstance(kinds := block.config.cp_comm_type, list):
            # At CP 1, Megatron does not hand a layer its own.
            attention.core_attention.context_kind = kinds[layer.layer_number - 1]
        for name in ("input_layernorm", "pre_mlp_layernorm"):
            _cut_norm(layer, name, y)
        for name in ("self_attn_bda", "mlp_bda"):
            setattr(layer, name, partial(_with_own_dropout, getattr(layer, name)))
    _cut_norm(block, "final_layernorm", y)


def _require_plain(layer: Any) -> None:
    known = {"self_attention": SelfAttention, "mlp": MLP, "cross_attention": IdentityOp}
    parts = [(name, getattr(layer, name, None), kind) for name, kind in known.items()]
    if core := getattr(parts[0][1], "core_attention", None):
        parts.append(("core_attention", core, DotProductAttention))
    for name, found, kind in parts:
        if not isinstance(found, kind):
            raise ConfigError(f"--tp-2d does not support {type(found).__name__} as {name}.")
    cut = (
        *("input_layernorm.", "pre_mlp_layernorm.", "mlp.linear_fc1.", "mlp.linear_fc2."),
        *(f"self_attention.{name}." for name in ("linear_qkv", "linear_proj")),
        *(f"self_attention.{name}_layernorm." for name in "qk"),  # Megatron sums these over TP
    )
    for name, _ in layer.named_parameters():
        if not name.startswith(cut):
            raise ConfigError(f"--tp-2d does not know how to cut a layer's {name}.")


def _share_heads(attention: Any, parts: int) -> None:
    config = attention.config
    sizes = {
        "world_size": parts,
        "num_attention_heads_per_partition": config.num_attention_heads // parts,
        "num_query_groups_per_partition": config.num_query_groups // parts,
        "hidden_size_per_partition": attention.query_projection_size // parts,
    }
    for held in (vars(attention), vars(attention.core_attention)):
        held.update({name: size for name, size in sizes.items() if name in held})


def _cut_norm(owner: Any, name: str, y: GroupInfo) -> None:
    stock = getattr(owner, name)
    if stock is None or isinstance(stock, IdentityOp):
        return
    if type(stock).__name__ not in _NORMS:
        raise ConfigError(f"--tp-2d does not support {type(stock).__name__} as {name}.")
    for parameter in stock.parameters():
        sum_over_tp(parameter)
    if y.size > 1:
        setattr(owner, name, Norm(stock, owner.config, y))


def _with_own_dropout(choose: Callable[..., Any], training: bool, fused: bool) -> Any:
    """Ranks hold different tiles, so each drops from its own RNG state."""
    add = choose(training, fused)

    def add_forked(output: Any, residual: Any, probability: float) -> Any:
        forks = training and probability > 0
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else nullcontext():
            return add(output, residual, probability)

    return add_forked
