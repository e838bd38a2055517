"""Causal attention on one core and on two, and the memory of a rank as more share the sequence.

The peer is optional: pip install ring-attention-pytorch
"""

import importlib.util
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate

from mindspeed_ext.local_ranks import run_ranks

SEQUENCE, HEADS, SIZE = 8192, 4, 64
KINDS = {"ring": "p2p", "Ulysses": "a2a", "gathered": "all_gather"}
REPEATS = 3
ALONE = "one core"


def groups(kind: str):
    import torch.distributed as dist

    from mindspeed_ext.process_groups.groups import ContextGroups, GroupInfo

    world = GroupInfo(tuple(range(dist.get_world_size())), dist.get_rank(), dist.group.WORLD)
    alone = world.part(1)
    return ContextGroups(kind, world, *((world, alone) if kind == "a2a" else (alone, world)), alone)


def step(attend: Callable, shape: tuple[int, ...]) -> Callable[[], None]:
    """Forward and backward, on inputs that exist beforehand."""
    import torch

    inputs, grad = [torch.randn(shape, requires_grad=True) for _ in "qkv"], torch.randn(shape)
    return lambda: torch.autograd.grad(attend(*inputs), inputs, grad)


def ours(
    kind: str, sequence: int = SEQUENCE, heads: int = HEADS, size: int = SIZE
) -> Callable[[], None]:
    from mindspeed_ext.context_parallel.attention import attention
    from mindspeed_ext.context_parallel.masks import MaskSpec

    comms = groups(kind)
    attend = partial(attention, groups=comms, mask_spec=MaskSpec(causal=True), scale=size**-0.5)
    return step(attend, (sequence // comms.whole.size, 1, heads, size))


def contestants() -> dict[str, Callable[[], None]]:
    import torch.distributed as dist
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    from mindspeed_ext import ops

    alone = {
        ALONE: step(
            partial(ops.attention, scale=SIZE**-0.5, causal=True), (SEQUENCE, 1, HEADS, SIZE)
        ),
        "one core, torch's SDPA": step(partial(sdpa, is_causal=True), (1, HEADS, SEQUENCE, SIZE)),
    }
    runs = alone if dist.get_rank() == 0 else dict.fromkeys(alone, lambda: None)
    runs |= {f"CP 2, {name}": ours(kind) for name, kind in KINDS.items()}
    half = (SEQUENCE, 1, HEADS // 2, SIZE)
    runs["limit: half the heads a core, no messages"] = step(
        partial(ops.attention, scale=SIZE**-0.5, causal=True), half
    )
    if importlib.util.find_spec("ring_attention_pytorch"):
        from ring_attention_pytorch import ring_flash_attn

        options = {"ring_reduce_col": True, "striped_ring_attn": True, "bucket_size": 512}
        runs["CP 2, ring-attention-pytorch"] = step(
            partial(ring_flash_attn, causal=True, **options), (1, SEQUENCE // 2, HEADS, SIZE)
        )
    return runs


def gpt() -> dict[str, Callable[[], None]]:
    """Through Megatron's schedule and DDP, with all ranks in one ring."""
    import torch.distributed as dist

    from mindspeed_ext.parity import Job
    from mindspeed_ext.parity.trainer import Trainer

    size = dist.get_world_size()
    model = {"num_layers": 1, "hidden_size": HEADS * SIZE, "ffn_hidden_size": 1024}
    model |= {"num_attention_heads": HEADS, "num_query_groups": HEADS, "kv_channels": SIZE}
    batch = {"seq_length": SEQUENCE, "microbatches": 1, "micro_batch_size": 1}
    trainer = Trainer(Job(size, model, layout={"context_parallel_size": size}, **batch))
    return {ALONE if size == 1 else f"CP {size}, ring": partial(trainer.forward_backward, 0)}


def best_seconds(build: Callable[[], dict[str, Callable[[], None]]]) -> dict[str, float]:
    import torch.distributed as dist

    from mindspeed_ext.patches.fused_ops import cpu

    cpu.keep_freed_memory(lambda: None)  # as building a model does
    runs = build()
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(REPEATS):
        for name, run in runs.items():
            dist.barrier()
            start = time.perf_counter()
            run()
            dist.barrier()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def megabytes(kind: str) -> tuple[float, float]:
    """What attention keeps for the backward pass, and its peak above its inputs."""
    import torch

    run, kept = ours(kind, sequence=2048, heads=8, size=128), {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with hooks, torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    return sum(kept.values()) / 2**20, peak / 2**20


def memory() -> list[tuple[float, float]]:
    """The least of several runs: the profiler misses a tensor that one of gloo's threads frees."""
    return [min(megabytes(kind) for _ in range(5)) for kind in KINDS.values()]


def print_speed() -> None:
    print("| Forward and backward | ms | Speed vs one core |\n|---|--:|--:|")
    for what, build, sizes in (("Attention", contestants, [2]), ("GPT", gpt, [1, 2])):
        best = {}
        for size in sizes:
            best |= run_ranks(best_seconds, size, build)[0]
        for name, seconds in best.items():
            print(f"| {what}, {name} | {seconds * 1e3:,.0f} | {best[ALONE] / seconds:.2f}x |")


def print_memory() -> None:
    print("\n| MiB a rank: kept / peak | " + " | ".join(KINDS) + " |\n|---|" + "--:|" * len(KINDS))
    for size in (1, 2, 4, 8):
        worst = (max(ranks) for ranks in zip(*run_ranks(memory, size), strict=True))
        print(f"| CP {size} | " + " | ".join(f"{k:.1f} / {p:.0f}" for k, p in worst) + " |")


if __name__ == "__main__":
    print_speed()
    print_memory()
