"""Bytes that a rank sends for one layer, forward and backward, under each kind of TP.

Every call to torch.distributed is counted at what a ring sends for it.
"""

import contextlib
import io
from collections.abc import Callable
from typing import Any

from mindspeed_ext.local_ranks import run_ranks

#: Llama 3's proportions: an MLP 3.5 times as wide as the hidden size, and 8 key heads for 64.
MODEL = {
    "num_layers": 1,
    "hidden_size": 512,
    "ffn_hidden_size": 1792,
    "num_attention_heads": 64,
    "num_query_groups": 8,
}
TOKENS = 128
#: TP, and for it: pairs of --tp-x and --tp-y, and of --nd1-dim1-size and --nd2-dim1-size.
SIZES = {
    8: ([(4, 2), (2, 4)], [(4, 2)]),
    16: ([(8, 2), (4, 4)], [(8, 2)]),
    64: ([(8, 8)], [(16, 4)]),
}
#: Larger worlds are one rank on torch's fake backend.
MOST_REAL_RANKS = 16
#: For each collective: the argument that holds the whole tensor, and the laps that it takes.
_LAPS = {
    "all_reduce": ("tensor", 2),
    "all_gather_into_tensor": ("output_tensor", 1),
    "all_gather_single": ("output_tensor", 1),
    "reduce_scatter_tensor": ("input", 1),
    "reduce_scatter_single": ("input", 1),
    "all_to_all_single": ("input", 1),
}


class Counter:
    """Calls still go through."""

    def __init__(self) -> None:
        import torch.distributed as dist

        from mindspeed_ext.megatron_adaptor import patch_manager

        self.sent, self._inside = 0.0, False
        for name in filter(vars(dist).__contains__, (*_LAPS, "batch_isend_irecv")):
            target = f"torch.distributed.{name}"
            patch_manager.register_patch(target, self._wrapper(name), mode="wrap", order=99)
        patch_manager.apply_patches()

    def _wrapper(self, name: str) -> Callable[..., Any]:
        from mindspeed_ext.patching import bind

        def count(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            outer, self._inside = self._inside, True
            if not outer:  # one collective may call another
                self.sent += _cost(name, bind(original, args, kwargs).arguments)
            try:
                return original(*args, **kwargs)
            finally:
                self._inside = outer

        return count


def _cost(name: str, given: dict[str, Any]) -> float:
    import torch.distributed as dist

    if name not in _LAPS:
        return sum(op.tensor.nbytes for op in given["p2p_op_list"] if op.op.__name__ == "isend")
    (argument, laps), group = _LAPS[name], given["group"]
    whole, kept = given[argument], 1 / dist.get_world_size(group)
    if sizes := given.get("input_split_sizes"):
        kept = sizes[dist.get_rank(group)] / sum(sizes)
    return float(whole.nbytes * laps * (1 - kept))


def cases(tp: int) -> dict[str, dict[str, Any]]:
    grids, nd = SIZES[tp]
    found: dict[str, dict[str, Any]] = {
        "ordinary": {},
        "sequence parallel": {"sequence_parallel": True},
    }
    found |= {f"2D, {x} x {y}": {"tp_2d": True, "tp_x": x, "tp_y": y} for x, y in grids}
    for first, second in nd:
        sizes = {"use_nd_matmul": True, "nd1_dim1_size": first, "nd2_dim1_size": second}
        found[f"nd-matmul, {first} and {second}"] = sizes
        found["the same, sequence parallel"] = sizes | {"sequence_parallel": True}
    return found


def _one_layer(counter: Counter, tp: int, flags: dict[str, Any], model: dict[str, int]) -> float:
    """A middle pipeline stage of one layer; in units of its whole input."""
    from mindspeed_ext import megatron_adaptor

    # isort: split
    import torch
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.transformer_block import TransformerBlock

    from mindspeed_ext.parity import Job
    from mindspeed_ext.parity.model import transformer_config

    megatron_adaptor.configure(**flags)
    parallel_state.initialize_model_parallel(tp, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    split = flags.get("sequence_parallel", False)
    layout = {"tensor_model_parallel_size": tp, "sequence_parallel": split}
    config = transformer_config(
        Job(model=model, layout=layout | {"gradient_accumulation_fusion": False})
    )
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    block = TransformerBlock(config, spec, pre_process=False, post_process=False)
    width = config.hidden_size // (tp if flags.get("tp_2d") else 1)
    block.set_input_tensor(torch.randn(TOKENS // (tp if split else 1), 1, width).requires_grad_())
    counter.sent = 0
    block(None, None).sum().backward()
    parallel_state.destroy_model_parallel()
    return float(counter.sent / (TOKENS * config.hidden_size * 4))


def count(tp: int, jobs: dict[str, dict[str, Any]], model: dict[str, int]) -> dict[str, float]:
    """On each rank."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.get_world_size() < tp:
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=tp)
    counter = Counter()
    with contextlib.redirect_stdout(io.StringIO()):
        return {name: _one_layer(counter, tp, flags, model) for name, flags in jobs.items()}


def main() -> None:
    print("| TP | Layers | Sent | Against ordinary TP |\n|--:|---|--:|--:|")
    for tp in SIZES:
        real = tp <= MOST_REAL_RANKS
        ranks = run_ranks(count, tp if real else 1, tp, cases(tp), MODEL, timeout=600)
        sent = {name: max(rank[name] for rank in ranks) for name in ranks[0]}
        for name, size in sent.items():
            row = (
                f"{tp}{'' if real else ' †'}",
                name,
                f"{size:.2f}",
                f"{size / sent['ordinary']:.2f}",
            )
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
