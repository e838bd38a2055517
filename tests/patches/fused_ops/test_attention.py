from itertools import accumulate

import pytest
import torch

from mindspeed_ext import ops
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.ops.memo import once_per_tensor
from mindspeed_ext.patches.fused_ops import attention
from tests.patches.fused_ops.levels import (
    BATCH,
    SEQ,
    assert_same,
    build,
    compare_levels,
    has_option,
    in_rank,
    losses,
    outcome,
    text,
)

pytestmark = pytest.mark.lane
AHEAD = torch.arange(SEQ) - torch.arange(SEQ)[:, None]
CAUSAL = (AHEAD > 0).expand(BATCH, 1, -1, -1)
DOCUMENT = torch.arange(SEQ) // torch.tensor([5, 9]).view(2, 1, 1, 1)
PADDING = torch.arange(SEQ) < torch.tensor([0, 3]).view(2, 1, 1, 1)


def _masks():
    gpt = build()
    real = ~PADDING.view(BATCH, SEQ)
    for mask in (None, CAUSAL, CAUSAL | (DOCUMENT.mT != DOCUMENT), CAUSAL | PADDING, PADDING):
        assert compare_levels(gpt, lambda mask=mask: losses(gpt, mask) * real)["attention"] == 2
    by_head = CAUSAL & (torch.arange(8) % 2 == 0).view(-1, 1, 1)
    assert compare_levels(gpt, lambda: losses(gpt, by_head))["attention"] == 0


def test_given_masks_are_honoured():
    in_rank(_masks)


def _plain_causal():
    seen, op = [], ops.attention
    ops.attention = lambda *args, **kwargs: seen.append(kwargs) or op(*args, **kwargs)
    gpt, mask = build(), CAUSAL.clone()
    losses(gpt, mask)
    mask[1, 0, 7, 2] = True
    losses(gpt, mask)
    assert ["mask" in options for options in seen] == [False, False, True, True]


def test_a_plain_causal_mask_is_dropped_until_it_changes():
    in_rank(_plain_causal)


def test_every_change_to_the_triangle_is_noticed():
    triangle = torch.ones(4, 4, dtype=torch.bool).triu(1)
    assert attention._is_triangle(triangle)
    for flip in torch.eye(16, dtype=torch.bool):
        assert not attention._is_triangle(triangle ^ flip.view(4, 4))
    assert not any(attention._is_triangle(torch.ones_like(triangle).triu(d)) for d in (0, 2))


def test_aliases_share_one_result():
    calls = []
    remembered = once_per_tensor(lambda tensor: calls.append(1) or int(tensor.sum()))
    tensor = torch.ones(3)
    assert [remembered(tensor), remembered(tensor.detach()), remembered(tensor[1:])] == [3, 3, 2]
    assert len(calls) == 2


def _options():
    for fields in (
        {"apply_query_key_layer_scaling": True, "attention_softmax_in_fp32": True},
        {"softmax_scale": 0.7, "num_query_groups": 8},
        {"recompute_granularity": "selective"},
    ):
        gpt = build(**fields)
        assert compare_levels(gpt, lambda gpt=gpt: losses(gpt, CAUSAL))["attention"] >= 2
    for name, value in (("softmax_type", "off-by-one"), ("attn_logit_softcapping", 0.5)):
        if has_option(name):
            gpt = build(**{name: value})
            assert compare_levels(gpt, lambda gpt=gpt: losses(gpt))["attention"] == 0


def test_options_are_served_or_left_to_stock():
    in_rank(_options)


def _window():
    windowed, plain = build(window_size=(3, 0)), build()
    expected, _ = outcome(plain, lambda: losses(plain, CAUSAL | (AHEAD < -3)), level=0)
    for mask in (None, CAUSAL):
        for level in (0, 1):
            actual, _ = outcome(windowed, lambda mask=mask: losses(windowed, mask), level)
            assert_same(actual, expected)
    mask = CAUSAL | (DOCUMENT.mT != DOCUMENT)
    expected, _ = outcome(plain, lambda: losses(plain, mask | (AHEAD < -3)), level=0)
    assert_same(outcome(windowed, lambda: losses(windowed, mask))[0], expected)


def test_sliding_window():
    in_rank(_window)


def _cross():
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnMaskType

    core = DotProductAttention(build().config, 1, AttnMaskType.padding, "cross")
    core.inputs = torch.nn.ParameterList(
        torch.randn(length, BATCH, heads, 8) for length, heads in ((5, 8), (SEQ, 4), (SEQ, 4))
    )
    for mask in (None, PADDING):
        assert compare_levels(core, lambda mask=mask: core(*core.inputs, mask))["attention"] == 1


def test_cross_attention():
    in_rank(_cross)


def _packing(lengths, slots=None):
    from megatron.core.packed_seq_params import PackedSeqParams

    real, padded = (n and torch.tensor([0, *accumulate(n)]).int() for n in (lengths, slots))
    longest = max(slots or lengths)
    return PackedSeqParams("thd", real, real, padded, padded, longest, longest)


def _packed(lengths, slots):
    gpt, batch = build(), text(batch=1)
    starts = accumulate([0, *(slots or lengths)])
    spans = [slice(start, start + n) for start, n in zip(starts, lengths, strict=False)]

    def one_by_one():
        return torch.cat([losses(gpt, batch=[x[:, span] for x in batch]) for span in spans], 1)

    def packed():
        every = losses(gpt, batch=batch, packed_seq_params=_packing(lengths, slots))
        return torch.cat([every[:, span] for span in spans], 1)

    actual, calls = outcome(gpt, packed)
    assert_same(actual, outcome(gpt, one_by_one, level=0)[0])
    assert calls["attention"] == 2 and calls["rope"] >= 4


@pytest.mark.parametrize("slots", [None, [4, 8, 4]])
def test_packed_sequences_equal_separate_ones(slots):
    in_rank(_packed, [3, 7, 2] if slots else [3, 8, 5], slots)


def _overfull():
    with pytest.raises(ConfigError, match="do not fit 16 tokens"):
        losses(build(), batch=text(batch=1), packed_seq_params=_packing([9, 7], [8, 8]))


def test_a_sequence_longer_than_its_slot_is_refused():
    in_rank(_overfull)


def _dropout():
    from megatron.core import parallel_state, tensor_parallel

    def run(**fields):
        gpt = build(attention_dropout=0.3, tensor_model_parallel_size=2, **fields)
        tensor_parallel.model_parallel_cuda_manual_seed(5)
        return gpt, outcome(gpt, lambda: losses(gpt))[0]

    gpt, kept = run()
    assert_same(run(recompute_granularity="selective")[1], kept)
    assert not torch.allclose(losses(gpt.eval()), kept["output"])
    assert torch.equal(losses(gpt), losses(gpt))

    core = gpt.train().decoder.layers[0].self_attention.core_attention
    x = torch.arange(SEQ * 8.0).sin().view(SEQ, 1, 1, 8).expand(-1, -1, 4, -1)
    outputs = [None, None]
    group = parallel_state.get_tensor_model_parallel_group()
    torch.distributed.all_gather_object(outputs, core(x, x, x, None), group)
    assert not torch.equal(*outputs)


def test_dropout_replays_in_recomputation_and_differs_between_ranks():
    in_rank(_dropout, ranks=2)
