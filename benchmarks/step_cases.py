"""The models that `step.py` times, and their arithmetic."""

from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Case:
    """A GPT with RMSNorm, SwiGLU, rotary positions and an untied output layer."""

    label: str
    seq: int = 512
    batch: int = 1
    layers: int = 2
    hidden: int = 256
    heads: int = 8
    kv_heads: int = 8
    head_size: int | None = None
    qk_norm: bool = False
    ffn: int = 1024
    vocab: int = 8192
    experts: int | None = None
    top_k: int = 1
    dropout: float = 0.0
    dtype: str = "float32"

    @property
    def channels(self) -> int:
        return self.head_size or self.hidden // self.heads

    def flops(self) -> int:
        """Matrix products of a forward and a backward pass, with half of the attention scores."""
        projections = 2 * self.hidden * self.channels * (self.heads + self.kv_heads)
        mlp = (3 * self.ffn * self.top_k + (self.experts or 0)) * self.hidden
        a_layer = projections + mlp + self.seq * self.heads * self.channels
        return 6 * self.batch * self.seq * (self.layers * a_layer + self.vocab * self.hidden)


CASES = {
    "dense": Case("dense, sequence 512"),
    "long": Case("dense, sequence 2,048", seq=2048),
    "moe": Case("64 experts, top 4, sequence 512", experts=64, top_k=4, ffn=128),
    "dense-dropout": Case("dense, sequence 512, dropout 0.1", dropout=0.1),
    "long-dropout": Case("dense, sequence 1,024, dropout 0.1", seq=1024, dropout=0.1),
    "gqa": Case(
        "GQA 6:2, hidden 384, 3 x 333 tokens",
        seq=333,
        batch=3,
        hidden=384,
        heads=6,
        kv_heads=2,
        ffn=1000,
        vocab=5003,
    ),
    "wide": Case(
        "hidden 512, head size 128, sequence 1,024",
        seq=1024,
        layers=1,
        hidden=512,
        heads=4,
        kv_heads=4,
        ffn=1408,
        vocab=4096,
    ),
    "few-experts": Case(
        "8 experts, top 2, 2 x 384 tokens", seq=384, batch=2, experts=8, top_k=2, ffn=448
    ),
    "bf16": Case("dense, sequence 128, bf16", seq=128, vocab=2048, dtype="bfloat16"),
}

_qwen3 = partial(Case, seq=4096, head_size=128, qk_norm=True, vocab=151936, dtype="bfloat16")
#: For an accelerator with 80 GB.
LARGE_CASES = {
    "qwen3-1.7b": _qwen3("Qwen3-1.7B, 4,096 tokens", layers=28, hidden=2048, heads=16, ffn=6144),
    "qwen3-8b": _qwen3(
        "4 layers of Qwen3-8B, 2 x 4,096", batch=2, layers=4, hidden=4096, heads=32, ffn=12288
    ),
    "qwen3-30b-a3b": _qwen3(
        "2 layers of Qwen3-30B-A3B, 2 x 4,096",
        batch=2,
        hidden=2048,
        heads=32,
        kv_heads=4,
        ffn=768,
        experts=128,
        top_k=8,
    ),
}
