"""Packed rotary embedding, against Megatron's own."""

import pytest
import torch

from mindspeed_ext import settings
from mindspeed_ext.patches import release
from tests.patches.fused_ops.levels import counting_ops
from tests.ranks import run_ranks


def _compare(size):
    from megatron.core import parallel_state
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(context_parallel_size=size)
    torch.manual_seed(0)
    cu_seqlens, x = torch.tensor([0, 8, 20, 24]).int(), torch.randn(24 // size, 2, 8)
    # By position in a sequence, and one for each token of the pack. Some leave channels unrotated.
    cases = [(12, 8, {}), (24, 4, {})]
    cases += [(n, 8, {"max_seqlen": 12}) for n in (12, 24) if release.at_least("0.21")]
    for length, channels, options in cases:
        for interleaved in (False, True):
            config = TransformerConfig(
                num_layers=1, hidden_size=16, num_attention_heads=2, rotary_interleaved=interleaved
            )
            inputs = x, torch.randn(length, 1, 1, channels), config, cu_seqlens
            with settings.override(optimization_level=0):
                expected = apply_rotary_pos_emb(*inputs, mscale=1.5, **options)
            with counting_ops() as calls:
                actual = apply_rotary_pos_emb(*inputs, mscale=1.5, **options)
            torch.testing.assert_close(actual, expected)
            assert calls == {"rope": 1}


@pytest.mark.lane
@pytest.mark.parametrize("size", [1, 2])
def test_packed_sequences_are_rotated_in_one_call(size):
    run_ranks(_compare, size, size)
