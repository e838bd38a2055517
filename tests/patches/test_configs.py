"""Configs and layer specs that a framework builds by itself, written for NVIDIA's stack."""

import copy
import dataclasses
import pickle

import pytest

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity import Job
from mindspeed_ext.patches import release
from mindspeed_ext.patching import bind
from tests.ranks import RankError, parity_report, run_ranks

pytestmark = pytest.mark.lane

SIZE = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
FUSIONS = {"apply_rope_fusion": True, "masked_softmax_fusion": True, "persist_layer_norm": True}


def check_configs():
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    from mindspeed_ext import megatron_adaptor

    @dataclasses.dataclass
    class Own(TransformerConfig):
        vision_width: int = 3

    for cls in (TransformerConfig, Own):
        config = cls(**SIZE, **FUSIONS)
        assert not any(getattr(config, name) for name in FUSIONS)
        assert getattr(config, "transformer_impl", "local") == "local"
        with pytest.raises(ConfigError, match=f"this {cls.__name__} cannot run .*--fp8-format"):
            cls(**SIZE, fp8="hybrid")

        megatron_adaptor.repatch({})
        with pytest.raises(ConfigError, match=r"use_flash_attn=True, but .* give it to repatch"):
            cls(**SIZE, use_flash_attn=True)
        megatron_adaptor.repatch({"use_flash_attn": True})
        config = cls(**SIZE, use_flash_attn=True, swap_attention=False)
        assert type(config) is cls and config.use_flash_attn
        assert copy.deepcopy(config).use_flash_attn
        assert dataclasses.replace(config, num_layers=4).num_layers == 4
        with pytest.raises(ConfigError, match="does not implement MindSpeed's --swap-attention"):
            cls(**SIZE, swap_attention=True)
        with pytest.raises(TypeError, match="num_layrs"):
            cls(**SIZE, num_layrs=2)
    assert Own(**SIZE, vision_width=5, use_flash_attn=True).vision_width == 5
    assert pickle.loads(pickle.dumps(TransformerConfig(**SIZE))).hidden_size == 32

    optimizer = OptimizerConfig()
    optimizer.use_precision_aware_optimizer = True
    with pytest.raises(ConfigError, match="--use-precision-aware-optimizer"):
        get_megatron_optimizer(optimizer, [])

    megatron_adaptor.patch_manager.remove_patches()
    assert TransformerConfig(**SIZE, masked_softmax_fusion=True).masked_softmax_fusion


def test_configs_and_their_subclasses_are_adapted_or_refused_and_take_our_flags():
    run_ranks(check_configs, 1)


def te_spec(original, *args, **kwargs):
    call = bind(original, args, kwargs)
    call.arguments["use_transformer_engine"] = True
    vars(call.arguments["config"]).update(FUSIONS)  # after its validation, as frameworks do
    block = original(*call.args, **call.kwargs)
    for spec in block.layer_specs:  # the one checkpoint key in which the two kinds differ
        spec.submodules.sharded_state_dict_keys_map = {
            "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"
        }
    return block


def train_on_te_specs(job):
    from mindspeed_ext.megatron_adaptor import patch_manager
    from mindspeed_ext.parity.trainer import Trainer

    target = "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"
    patch_manager.register_patch(target, te_spec, mode="wrap", order=1)
    patch_manager.apply_patches()
    run = Trainer(job)
    names = {name.split(".", 3)[-1] for name, _ in run.chunks[0].named_parameters()}
    assert names >= {
        "self_attention.linear_qkv.layer_norm_weight",
        "mlp.linear_fc1.layer_norm_weight",
        "pre_mlp_layernorm.weight",
        "mlp.experts.linear_fc2.weight1",
    }
    assert not any("local_experts" in name or "input_layernorm" in name for name in names)
    if not job.flags:
        assert_state_dicts_agree(run.chunks[0])
    return [run.step(number) for number in range(job.steps)]


def assert_state_dicts_agree(chunk):
    """Megatron loads the one into the other."""
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    sharded = chunk.sharded_state_dict(metadata={"dp_cp_group": group})
    assert {name for name in sharded.keys() ^ chunk.state_dict() if "_extra" not in name} == set()


def test_transformer_engine_specs_train_like_local_ones():
    job = Job(
        world_size=2,
        model={"num_moe_experts": 4, "moe_layer_freq": 2, "qk_layernorm": True},
        layout={
            "tensor_model_parallel_size": 2,
            "sequence_parallel": True,
            "expert_model_parallel_size": 2,
            "expert_tensor_parallel_size": 1,
            "moe_grouped_gemm": True,
            "moe_permute_fusion": True,
        },
        ddp=dict.fromkeys(
            ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"), True
        ),
        steps=2,
    )
    report = parity_report(job, train=train_on_te_specs)
    assert not report.failures()


def check_layer_spec():
    import torch
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        **SIZE, num_moe_experts=2, moe_grouped_gemm=True, add_bias_linear=False
    )
    spec = specs.get_gpt_layer_with_transformer_engine_spec(2, moe_grouped_gemm=True)
    first, second = (GPTModel(config, spec, 64, 8).eval() for _ in range(2))
    assert "decoder.layers.0.self_attention.linear_qkv.layer_norm_bias" in first.state_dict()
    for parameter in first.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    second.load_state_dict(first.state_dict(), assign=True)  # which replaces the parameters
    ids = torch.arange(8)[None]
    assert torch.equal(first(ids, ids, None), second(ids, ids, None))

    local = GPTModel(config, specs.get_gpt_decoder_block_spec(config, False), 64, 8)
    assert any("local_experts" in name for name in local.state_dict())
    with pytest.raises(ConfigError, match="multi_latent_attention needs transformer_engine"):
        specs.get_gpt_layer_with_transformer_engine_spec(multi_latent_attention=True)


def test_a_transformer_engine_layer_spec_builds_and_loads():
    run_ranks(check_layer_spec, 1)


@pytest.mark.slow
def test_transformer_engine_specs_under_zero_2_and_2d_tp():
    model = {"num_moe_experts": 2, "moe_layer_freq": 2}
    job = Job(2, model, layout={"moe_grouped_gemm": True}, steps=2)
    if release.at_least("0.16"):
        sharded = dataclasses.replace(job, flags={"zero_stage": 2})
        assert not parity_report(sharded, train=train_on_te_specs).failures()
    tiled = Job(2, layout={"tensor_model_parallel_size": 2}, flags={"tp_2d": True, "tp_x": 2})
    with pytest.raises(RankError, match="need Megatron's local layer spec"):
        run_ranks(train_on_te_specs, 2, tiled)
