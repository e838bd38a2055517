"""Where 2D TP and nd-matmul join Megatron. Each follows the groups that were made."""

import importlib
from dataclasses import replace
from math import lcm
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes, site
from mindspeed_ext.patches.process_groups import extra, state
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.process_groups.layout import Layout
from mindspeed_ext.process_groups.schemes import TensorScheme
from mindspeed_ext.rules import book
from mindspeed_ext.tensor_parallel_2d import checks
from mindspeed_ext.utils.attrs import swapped

PATCHES = PatchSet()
_TRANSFORMER = "megatron.core.transformer"
_BLOCK = f"{_TRANSFORMER}.transformer_block.TransformerBlock"
_P2P = "megatron.core.pipeline_parallel.p2p_communication"
_FINALIZE = "megatron.core.distributed.finalize_model_grads"


def _scheme() -> TensorScheme:
    layout = state.layout()
    return layout.tensor if layout else TensorScheme()


def _layout() -> Layout:
    return state.require_layout("--tp-2d")[1]


def _is_2d() -> bool:
    return _scheme().xy is not None


def _is_nd() -> bool:
    return _scheme().nd is not None


def _is_either() -> bool:
    return _is_2d() or _is_nd()


def _is_asked_for() -> bool:
    args = vars(settings.get())
    return bool(args.get("tp_2d") or args.get("use_nd_matmul")) and not args.get("dist_train")


@PATCHES.wrap(
    f"{_BLOCK}.__init__",
    reason="Checks the model, and under 2D TP cuts its linear layers and norms.",
    when=lambda: _is_either() or _is_asked_for(),
)
def build_block(original: Call, block: Any, *args: Any, **kwargs: Any) -> None:
    from mindspeed_ext.patches.tensor_parallel_2d import convert

    if not _is_either():
        raise ConfigError("set --tp-2d or --use-nd-matmul before initialize_model_parallel.")
    fields = vars(bind(original, (block, *args), kwargs).arguments["config"])
    site.check(fields | {"tp_2d": _is_2d(), "use_nd_matmul": _is_nd()}, topics=[book.TP_2D])
    checks.check_widths(_layout(), fields.get)
    original(block, *args, **kwargs)
    if _is_2d():
        convert.to_2d(block, _layout())


@PATCHES.wrap(f"{_BLOCK}.forward", reason="2D layers work on tiles.", when=_is_2d)
def run_block(original: Call, *args: Any, **kwargs: Any) -> Any:
    from mindspeed_ext.patches.tensor_parallel_2d import hidden_states

    return hidden_states.run_block(original, bind(original, args, kwargs), _layout())


@PATCHES.wrap(f"{_TRANSFORMER}.mlp.MLP.__init__", reason="Shards MLP weights.", when=_is_nd)
def build_mlp(original: Call, mlp: Any, *args: Any, **kwargs: Any) -> None:
    from mindspeed_ext.patches.tensor_parallel_2d import convert

    original(mlp, *args, **kwargs)
    convert.to_nd(mlp)
    mlp.register_forward_pre_hook(_check_tokens)


def _check_tokens(mlp: Any, inputs: tuple[Any, ...]) -> None:
    layout = _layout()
    parts = layout.cp * (layout.tp if mlp.config.sequence_parallel else 1)
    for x in inputs[:1]:  # Megatron passes it by position
        checks.check_rows(layout, "sequence length", len(x) * parts)


@PATCHES.wrap(
    f"{_P2P}._communicate",
    moved={changes.P2P_COMMUNICATOR: f"{_P2P}.P2PCommunicator._communicate"},
    reason="Stages pass tiles, of [sequence, batch, hidden size / TP].",
    when=_is_2d,
)
def pass_tiles(original: Call, *args: Any, tensor_shape: Any, **kwargs: Any) -> Any:
    if tensor_shape:
        tensor_shape = (*tensor_shape[:-1], tensor_shape[-1] // _layout().tp)
    return original(*args, tensor_shape=tensor_shape, **kwargs)


@PATCHES.wrap(
    "megatron.core.models.common.embeddings.rope_utils.apply_rotary_pos_emb",
    reason="Positions in packed sequences follow from the rank in tp-y-cp.",
    when=lambda: _scheme().y > 1,
)
def rotate(original: Call, *args: Any, **kwargs: Any) -> Any:
    call, group = bind(original, args, kwargs), extra.group("tp_y_cp")
    if "cp_group" in call.arguments:
        call.arguments["cp_group"] = group
    with swapped(importlib.import_module(state.MODULE), _CONTEXT_PARALLEL_GROUP=group):
        return original(*call.args, **call.kwargs)


_SUMS = "Biases and gains get partial gradients, which it sums only under sequence parallelism."


@PATCHES.wrap(f"{_FINALIZE}._allreduce_layernorm_grads", reason=_SUMS, when=_is_either)
def sum_replicated_gradients(
    original: Call, model: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    with swapped(config, sequence_parallel=True):
        original(model, config, *args, **kwargs)


@PATCHES.wrap(
    f"{_TRANSFORMER}.mlp.apply_swiglu_sharded_factory",
    reason="Megatron forgets that a weight's columns are cut too.",
    when=_is_either,
)
def keep_column_offset(original: Call, sharded: Any, *args: Any, **kwargs: Any) -> Any:
    factory = original(sharded, *args, **kwargs)
    if len(sharded.local_shape) < 2:
        return factory
    names = ("global_shape", "global_offset", "axis_fragmentations")
    last = {name: getattr(sharded, name)[-1] for name in names}

    def build(*arguments: Any) -> list[Any]:
        return [
            replace(half, **{name: (*getattr(half, name)[:-1], last[name]) for name in names})
            for half in factory.build_fn(*arguments)
        ]

    return replace(factory, build_fn=build)


def _wants_2d() -> bool:
    return bool(getattr(settings.get(), "tp_2d", False))


_FEW_GROUPS = "Megatron wants a query group a TP rank, where 2D TP needs one a rank of tp-x."


@PATCHES.wrap(
    f"{_TRANSFORMER}.transformer_config.TransformerConfig.__post_init__",
    reason=_FEW_GROUPS,
    when=_wants_2d,
)
def allow_few_groups(original: Call, config: Any, *args: Any, **kwargs: Any) -> None:
    groups = config.num_query_groups or config.num_attention_heads
    config.num_query_groups = groups
    with swapped(config, num_query_groups=lcm(groups, config.tensor_model_parallel_size)):
        original(config, *args, **kwargs)


@PATCHES.wrap(f"{_TRANSFORMER}.attention.Attention.__init__", reason=_FEW_GROUPS, when=_is_2d)
def build_with_few_groups(original: Call, attention: Any, *args: Any, **kwargs: Any) -> None:
    config = bind(original, (attention, *args), kwargs).arguments["config"]
    with swapped(config, num_query_groups=lcm(config.num_query_groups, _layout().tp)):
        original(attention, *args, **kwargs)
    attention.kv_projection_size = config.kv_channels * config.num_query_groups
