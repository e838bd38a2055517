"""Megatron's own CLIP and LLaVA, without Transformer Engine."""

from dataclasses import replace

import pytest
import torch

from mindspeed_ext.parity import Job
from mindspeed_ext.patches import release
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane

VIT = {
    "num_layers": 2,
    "num_attention_heads": 4,
    "normalization": "LayerNorm",
    "layernorm_epsilon": 0.01,
    "gated_linear_unit": False,
    "activation_func": torch.nn.functional.gelu,
    "add_bias_linear": True,
}
IMAGE = {"img_h": 8, "img_w": 8, "patch_dim": 4}


def _start(**degrees):
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(**degrees)
    tensor_parallel.model_parallel_cuda_manual_seed(1)


def _images():
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def _clip(kind):
    from megatron.core.models.vision import vit_layer_specs
    from megatron.core.models.vision.clip_vit_model import CLIPViTModel

    from mindspeed_ext.parity import model

    _start()
    spec = getattr(vit_layer_specs, f"get_vit_layer_with_{kind}_spec")()
    clip = CLIPViTModel(model.transformer_config(Job(model=VIT)), spec, **IMAGE)
    for parameter in clip.parameters():
        parameter.data.normal_(std=0.3)
    return {name: x.detach() for name, x in clip.named_parameters()}, clip(_images()).detach()


def _by_torch(weights):
    """CLIP on torch's own encoder layer."""
    local = {
        "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
        "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    }
    theirs = {
        "input_layernorm.": "norm1.",
        "pre_mlp_layernorm.": "norm2.",
        "self_attention.linear_qkv.": "self_attn.in_proj_",
        "self_attention.linear_proj.": "self_attn.out_proj.",
        "mlp.linear_fc": "linear",
    }
    for old, new in (local | theirs).items():
        weights = {name.replace(old, new): x for name, x in weights.items()}
    for name in (name for name in weights if "in_proj" in name):  # Megatron's are by head
        weights[name] = weights[name].unflatten(0, (4, 3, -1)).transpose(0, 1).flatten(0, 2)
    x = torch.nn.functional.conv2d(_images(), weights["conv1.weight"], stride=4).flatten(2).mT
    x = torch.cat([weights["class_token"].expand(2, 1, 32), x], 1)
    x = x + weights["position_embeddings.weight"]
    x = torch.layer_norm(x, [32], weights["ln_pre.weight"], weights["ln_pre.bias"], 0.01)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, 0.0, "gelu", 0.01, True, norm_first=True)
    for n in range(2):
        layer.load_state_dict({k: weights[f"decoder.layers.{n}.{k}"] for k in layer.state_dict()})
        x = layer(x)
    return x


@pytest.mark.parametrize("kind", ["local", "transformer_engine"])
def test_clip_is_torchs_encoder(kind):
    ((weights, output),) = run_ranks(_clip, 1, kind)
    torch.testing.assert_close(output, _by_torch(weights))


def _llava(kind, layout):
    """The summed loss of this rank's tokens, and its gradient in the vision model."""
    from megatron.core.models.multimodal import llava_spec
    from megatron.core.models.multimodal.llava_model import LLaVAModel
    from megatron.core.models.vision import vit_layer_specs
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.mlp import MLPSubmodules

    from mindspeed_ext.parity import model

    _start(**{name: size for name, size in layout.items() if name.endswith("_size")})
    job = Job(model=VIT, layout=layout | {"gradient_accumulation_fusion": False})
    vision = model.transformer_config(job)
    vision = replace(vision, sequence_parallel=False, context_parallel_size=1)
    vision.vision_model_type = "clip"
    llava = LLaVAModel(
        replace(model.transformer_config(job), qk_layernorm=True),
        getattr(llava_spec, f"decoder_model_with_{kind}_default_spec")(qk_layernorm=True),
        96,
        16,
        vision,
        getattr(vit_layer_specs, f"get_vit_layer_with_{kind}_spec")(),
        True,
        vision,
        MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear),
        language_position_embedding_type="rope",
        **IMAGE,
    )
    assert llava.language_model.decoder.layers[0].self_attention.q_layernorm.weight.numel() == 8
    model.set_initial_weights([llava])
    tokens = torch.randint(96, (2, 13), generator=torch.Generator().manual_seed(1))
    labels, places = tokens.roll(-1, 1), torch.arange(13).repeat(2, 1)
    tokens[:, 2] = labels[:, 1] = llava.image_token_index
    tiles = torch.ones(2, dtype=torch.int)
    losses, mask = llava(
        _images(), tokens, places, None, labels, torch.ones(2, 13), num_image_tiles=tiles
    )
    (loss := (losses * mask).sum()).backward()
    return torch.cat([loss.detach()[None], llava.vision_model.ln_pre.weight.grad])


@pytest.mark.parametrize("kind", ["local", "transformer_engine"])
def test_llava_trains_alike_under_sequence_and_context_parallelism(kind):
    (whole,) = run_ranks(_llava, 1, kind, {})
    assert whole.all()
    layout = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
    torch.testing.assert_close(run_ranks(_llava, 2, kind, layout), [whole] * 2)
    if release.has_training():  # where LLaVA finds the function that cuts a sequence
        parts = run_ranks(_llava, 2, kind, {"context_parallel_size": 2})
        torch.testing.assert_close(sum(parts), whole)
