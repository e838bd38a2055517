"""What must stay in fp32 while the model is in bf16."""

import pytest
import torch

from mindspeed_ext.parity import Job
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}


def _bias_after_a_step():
    from megatron.core.distributed import finalize_model_grads

    from mindspeed_ext.parity.trainer import Trainer

    model = {
        "num_layers": 1,
        "num_moe_experts": 2,
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    }
    trainer = Trainer(Job(model=model, layout=BF16))
    router = trainer.chunks[0].decoder.layers[0].mlp.router
    router.expert_bias.fill_(1)
    router.weight.data.copy_(torch.eye(2, 32))
    router(torch.eye(32, dtype=torch.bfloat16)[[0] * 513 + [1] * 511][:, None])
    finalize_model_grads(trainer.models)
    return router.expert_bias.tolist()


def test_the_router_tells_513_tokens_from_511():
    assert run_ranks(_bias_after_a_step, 1) == [pytest.approx([0.999, 1.001])]


def _residuals():
    from mindspeed_ext.parity.trainer import Trainer

    layout = BF16 | {"pipeline_model_parallel_size": 2, "pipeline_dtype": torch.bfloat16}
    trainer, seen = Trainer(Job(model={"fp32_residual_connection": True}, layout=layout)), []
    for layer in trainer.chunks[0].decoder.layers:
        layer.register_forward_hook(
            lambda _, args, kwargs, output: seen.append(
                [
                    x.detach().float().clone()
                    for x in (kwargs.get("hidden_states", *args[:1]), output[0])
                ]
            ),
            with_kwargs=True,
        )
    trainer.step(0)
    return seen[:2]


def test_an_fp32_residual_is_rounded_neither_by_a_layer_nor_between_stages():
    first, second = run_ranks(_residuals, 2)
    assert all((output != output.bfloat16()).any() for _, output in first + second)
    assert torch.equal(first[1][1], second[0][0])
