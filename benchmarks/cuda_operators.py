"""Time each operator's CUDA backend beside its portable one: forward and backward, in bf16.

Shapes are those of Qwen3-30B-A3B at 8,192 tokens. Prints a Markdown table.
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor

from mindspeed_ext import ops

TOKENS, HIDDEN, FFN, VOCAB, EXPERTS, TOP_K = 8192, 2048, 768, 151936, 128, 8
Work = Callable[[], object]


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def both_ways(fn: Callable[..., Tensor], *inputs: Tensor) -> Work:
    upstream = torch.randn_like(fn(*inputs))
    return lambda: torch.autograd.grad(fn(*inputs), inputs, upstream)


def qkv(*leading: int) -> list[Tensor]:
    return [random(*leading, heads, 128) for heads in (32, 4, 4)]


def attention(*leading: int, **options: object) -> Work:
    return both_ways(partial(ops.attention, scale=0.1, causal=True, **options), *qkv(*leading))


def block(**options: object) -> Work:
    inputs = [x.detach() for x in qkv(TOKENS, 1)]

    def work() -> object:
        out, lse, gradients = ops.attention_block(*inputs, scale=0.1, **options)
        return gradients(*inputs, out, lse, inputs[0])

    return work


def experts(count: int) -> Work:
    """With the gradients added into fp32 buffers, as in training."""
    counts = torch.randint(count, (TOKENS * TOP_K,)).bincount(minlength=count).tolist()
    weights = [random(2 * FFN, HIDDEN) for _ in counts]
    buffers = torch.zeros(count, 2 * FFN, HIDDEN, device="cuda").unbind()
    return both_ways(
        lambda x, *weights: ops.grouped_linear(x, weights, counts, grad_buffers=buffers),
        random(sum(counts), HIDDEN),
        *weights,
    )


def routing() -> Work:
    probs = random(TOKENS, EXPERTS).detach()
    chosen = torch.rand_like(probs, dtype=torch.float32).argsort(1) < TOP_K

    def there_and_back(tokens: Tensor) -> Tensor:
        rows, _, order = ops.permute_top_k(tokens, probs, chosen, TOP_K)
        return ops.unpermute(rows, order, TOKENS)

    return both_ways(there_and_back, random(TOKENS, HIDDEN))


def weight_gradient() -> Work:
    grad, x = random(TOKENS, 5120).detach(), random(TOKENS, HIDDEN).detach()
    return partial(ops.add_weight_gradient, torch.zeros(5120, HIDDEN, device="cuda"), grad, x)


def rope() -> Work:
    cos, sin = random(2, TOKENS, 1, 1, 128).detach()
    return both_ways(lambda x: ops.rope(x, cos, sin), random(TOKENS, 1, 32, 128))


def loss() -> Work:
    target = torch.randint(VOCAB, (TOKENS,), device="cuda")
    return both_ways(lambda logits: ops.cross_entropy(logits, target), random(TOKENS, VOCAB))


def norm(*shape: int) -> Work:
    return both_ways(partial(ops.rms_norm, eps=1e-6), random(*shape), random(shape[-1]))


DOCUMENTS = [0, *range(200, TOKENS, 500), TOKENS]
CASES: dict[str, Callable[[], Work]] = {
    "attention, 17 packed documents": partial(attention, TOKENS, cu_seqlens_q=DOCUMENTS),
    "attention, window of 1,024": partial(attention, TOKENS, 1, window=(1023, 0)),
    "ring block, causal": partial(block, window=(-1, 0)),
    "ring block, 17 packed documents": partial(block, window=(-1, 0), cu_seqlens_q=DOCUMENTS),
    "grouped linear, 128 experts": partial(experts, EXPERTS),
    "grouped linear, 16 experts": partial(experts, 16),
    "permute and unpermute": routing,
    "weight gradient into fp32": weight_gradient,
    "RMSNorm": partial(norm, TOKENS, HIDDEN),
    "RMSNorm of each head": partial(norm, TOKENS, 32, 128),
    "SwiGLU": lambda: both_ways(ops.swiglu, random(TOKENS * TOP_K, 2 * FFN)),
    "rotary embedding": rope,
    "cross entropy": loss,
}


def milliseconds(work: Work, calls: int = 5, repeats: int = 5) -> float:
    work()
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - began) / calls)
    return median(times)


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Operator, ms | CUDA backend | portable backend | speed-up |\n|---|--:|--:|--:|")
    for name, case in CASES.items():
        work = case()
        ours = milliseconds(work)
        with ops.use_body("portable"):
            plain = milliseconds(work)
        print(f"| {name} | {ours:.2f} | {plain:.2f} | {plain / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
