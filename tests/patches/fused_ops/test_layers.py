import pytest
import torch
import torch.nn.functional as F

from mindspeed_ext import settings
from mindspeed_ext.patches import release
from tests.patches.fused_ops.levels import (
    MOE,
    assert_same,
    build,
    compare_levels,
    has_option,
    in_rank,
    losses,
    outcome,
)

pytestmark = pytest.mark.lane
DENSE_CALLS = {"attention": 2, "rms_norm": 5, "swiglu": 2, "rope": 4, "cross_entropy": 1}


def compare(gpt=None, tolerance=1e-5, **fields):
    model = build(gpt, **fields)
    return compare_levels(model, lambda: losses(model), tolerance)


def _dense():
    for fields in (
        {},
        {"add_bias_linear": True, "layernorm_zero_centered_gamma": True},
        {"bias_activation_fusion": True},
        {"cross_entropy_loss_fusion": True, "tolerance": 0.01},  # Stock may round to bf16.
        {"rotary_interleaved": True, "gpt": {"rotary_percent": 0.5}},
        {"params_dtype": torch.bfloat16, "bf16": True, "tolerance": 0.05},
    ):
        assert compare(**fields) == DENSE_CALLS


def test_dense_model_equals_stock():
    in_rank(_dense)


def _variants():
    assert "swiglu" not in compare(activation_func=F.gelu)
    assert "swiglu" not in compare(gated_linear_unit=False)
    assert "rms_norm" not in compare(normalization="LayerNorm")
    for name in ("activation_func_clamp_value", "glu_linear_offset"):
        if has_option(name):
            assert not {"swiglu", "grouped_linear"} & set(compare(**MOE, **{name: 0.1}))


def test_variants_are_left_to_stock():
    in_rank(_variants)


def _flags():
    gpt = build()
    for flag, op in (
        ("use_flash_attn", "attention"),
        ("use_fused_rmsnorm", "rms_norm"),
        ("use_fused_swiglu", "swiglu"),
        ("use_fused_rotary_pos_emb", "rope"),
    ):
        assert outcome(gpt, lambda: losses(gpt), level=0, **{flag: True})[1] == {
            op: DENSE_CALLS[op]
        }


def test_a_flag_turns_on_its_operator_alone():
    in_rank(_flags)


def _experts():
    cases = [
        {},
        {"moe_token_dispatcher_type": "allgather"},
        {"num_moe_experts": 48},
        {"activation_func": F.gelu, "gated_linear_unit": False},
        {"activation_func": F.gelu, "moe_shared_expert_intermediate_size": 8},
        {"moe_expert_capacity_factor": 0.5},
        {"moe_router_topk": 1, "moe_router_pre_softmax": True, "moe_apply_probs_on_input": True},
    ]
    for fields in cases:
        calls = compare(**{**MOE, **fields})
        permutations = calls["permute"] + calls["permute_top_k"]
        assert (calls["grouped_linear"], permutations, calls["unpermute"]) == (4, 2, 2), fields


def test_experts_equal_stock():
    in_rank(_experts)


def _biased():
    gpt = build(**MOE, add_bias_linear=True)
    for name, layer in gpt.named_modules():
        if name.endswith("linear_fc2"):
            layer.explicit_expert_comm = True  # As with EP > 1. Otherwise stock raises.
    assert compare_levels(gpt, lambda: losses(gpt))["grouped_linear"] == 4


@pytest.mark.skipif(not release.at_least("0.16"), reason="Megatron refuses experts with biases")
def test_experts_with_biases():
    in_rank(_biased)


def _hooked():
    gpt = build(**MOE)
    layer = gpt.decoder.layers[0].mlp.experts.local_experts[2].linear_fc2
    layer.register_forward_hook(lambda module, args, out: (2 * out[0], out[1]))
    assert compare_levels(gpt, lambda: losses(gpt))["grouped_linear"] == 2


def test_experts_with_a_hook_are_called():
    in_rank(_hooked)


def _accumulated():
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    results = []
    for level in (0, 1):
        gpt = build(**MOE, gradient_accumulation_fusion=True)
        ddp = DistributedDataParallel(gpt.config, DistributedDataParallelConfig(), gpt)
        for _ in range(2):
            outcome(gpt, lambda ddp=ddp: losses(ddp), level)
        results.append({name: p.main_grad for name, p in gpt.named_parameters()})
    assert_same(*results)


def test_experts_accumulate_into_main_grad():
    in_rank(_accumulated)


def _keys():
    from megatron.core import parallel_state

    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    found = []
    for level in (0, 2):
        with settings.override(optimization_level=level):
            gpt = build(**MOE)
            losses(gpt)
            sharded = gpt.sharded_state_dict(metadata=metadata)
        found.append((list(gpt.state_dict()), {name: shard.key for name, shard in sharded.items()}))
    assert found[0] == found[1]
    assert "decoder.layers.0.mlp.experts.local_experts.3.linear_fc1.weight" in found[1][0]


def test_checkpoint_keys_stay_stock():
    in_rank(_keys)
