"""Take a block's input into tiles, and its output back out.

Tokens are reordered once, on the way in, so that the consecutive run which the sum over tp-y
leaves on each rank is its balanced share of the sequence for attention over tp-y-cp.
"""

from collections.abc import Callable
from inspect import BoundArguments
from typing import Any

from megatron.core.utils import WrappedTensor, make_viewless_tensor
from torch import Tensor

from mindspeed_ext.context_parallel.documents import positions
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.tensor_parallel_2d.convert import tp_comm
from mindspeed_ext.process_groups.layout import Layout
from mindspeed_ext.tensor_parallel_2d import checks, tiles
from mindspeed_ext.utils.attrs import swapped

_UNSUPPORTED = ("inference_context", "inference_params", "attention_bias", "extract_layer_indices")


def run_block(forward: Callable[..., Tensor], call: BoundArguments, layout: Layout) -> Tensor:
    given, block, tp = call.arguments, call.args[0], tp_comm()
    for name in _UNSUPPORTED:
        if given.get(name) is not None:
            raise ConfigError(f"--tp-2d does not support {name} in a forward pass.")
    x = given["hidden_states"] if block.pre_process else block.input_tensor
    x = x.unwrap() if isinstance(x, WrappedTensor) else x
    tokens, tiling = len(x), tiles.Tiling(layout.tp // layout.tensor.y, layout.tensor.y)
    checks.check_rows(layout, "sequence length", tokens * layout.cp)
    order = _order(layout, tokens, given["packed_seq_params"], x.device)
    if order is not None and given["packed_seq_params"] is None:
        own = order.chunk(tiling.columns)[tp.index // tiling.rows]
        given["rotary_pos_emb"] = _rows(given["rotary_pos_emb"], own)
        mask = given["attention_mask"]
        if layout.cp > 1 and mask is not None and mask.shape[-2] == tokens:
            given["attention_mask"] = mask.index_select(-2, own)
    tile = block.input_tensor
    if block.pre_process:
        given["hidden_states"] = tiles.move(_rows(x, order), tp, None, tiling)
    else:
        tile = x.view(tokens // tiling.rows, x.shape[1], -1)
    with swapped(block, input_tensor=tile):
        x = forward(*call.args, **call.kwargs)
    if block.post_process:
        return _rows(tiles.move(x, tp, tiling, None), None if order is None else order.argsort())
    # The next stage reads the sequence length off this shape.
    return make_viewless_tensor(x.reshape(tokens, x.shape[1], -1), True, keep_graph=True)


def _rows(x: Any, index: Tensor | None) -> Any:
    if isinstance(x, tuple):
        return tuple(_rows(part, index) for part in x)
    return x if x is None or index is None else x.index_select(0, index)


def _order(layout: Layout, tokens: int, packing: Any, device: Any) -> Tensor | None:
    """This CP rank's `tokens`, in the order in which the ranks of tp-y take them."""
    y, slots = layout.tensor.y, [tokens * layout.cp]
    if y == 1:
        return None
    if packing is not None:
        padded = packing.cu_seqlens_q_padded
        ends = packing.cu_seqlens_q if padded is None else padded
        slots = [*ends.diff().tolist(), slots[0] - int(ends[-1])]
    for slot in set(slots):
        checks.check_chunks(layout, "sequence length", slot)
    return positions(tuple(slot // layout.cp for slot in slots), range(y), y).to(device)
