"""Megatron gives all ranks of a sequence one RNG state; here each has its own."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()
_REPEATS = "All ranks of a sequence would draw the same noise."


@contextmanager
def per_rank_rng(rank: int, device: torch.device) -> Iterator[None]:
    """The shared RNG state moves on by one draw on every rank.

    So recomputation and checkpoints, which restore that state, repeat these draws too.
    """
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    shared = generator.get_state()
    digest = hashlib.blake2b(shared.numpy().tobytes(), digest_size=7, key=str(rank).encode())
    generator.manual_seed(int.from_bytes(digest.digest(), "little"))
    try:
        yield
    finally:
        generator.set_state(shared)
        torch.rand(1, device=device)


def _is_split() -> bool:
    return (layout := state.layout()) is not None and layout.cp > 1


def _on_own_tokens(device: torch.device, draw: Callable[..., Tensor], *args: Any) -> Tensor:
    from megatron.core.parallel_state import get_context_parallel_rank

    with per_rank_rng(get_context_parallel_rank(), device):
        return draw(*args)


@PATCHES.wrap(
    "megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add", reason=_REPEATS, when=_is_split
)
def hidden_dropout(original: Call, training: bool, *args: Any, **kwargs: Any) -> Any:
    add = original(training, *args, **kwargs)
    return partial(_drop_and_add, add) if training else add


def _drop_and_add(add: Callable[..., Tensor], output: Any, residual: Tensor, rate: float) -> Tensor:
    draw = partial(add, output, residual, rate)
    return _on_own_tokens(residual.device, draw) if rate else draw()


class _Dropout(torch.nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        stock = super().forward
        return _on_own_tokens(x.device, stock, x) if self.training and self.p else stock(x)


@PATCHES.wrap(
    "megatron.core.models.common.embeddings.language_model_embedding.LanguageModelEmbedding"
    ".__init__",
    reason=_REPEATS,
    when=_is_split,
)
def embedding_dropout(original: Call, embedding: Any, *args: Any, **kwargs: Any) -> None:
    original(embedding, *args, **kwargs)
    embedding.embedding_dropout = _Dropout(embedding.embedding_dropout.p)


@PATCHES.wrap(
    "megatron.core.transformer.moe.router.TopKRouter.apply_input_jitter",
    reason=_REPEATS,
    when=_is_split,
)
def router_jitter(original: Call, router: Any, *args: Any, **kwargs: Any) -> Tensor:
    draw = partial(original, router, *args, **kwargs)
    jitters = router.config.moe_input_jitter_eps is not None
    return _on_own_tokens(router.weight.device, draw) if jitters else draw()
