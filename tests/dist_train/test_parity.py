"""Loss, gradients, norm and weights over three steps, against one process."""

import random

import pytest

from mindspeed_ext.parity.job import MultimodalJob
from tests.dist_train import configs
from tests.dist_train.strict import make_strict
from tests.ranks import parity_report

SP = {"layout": {"sequence_parallel": True}}
PER_TOKEN = {"model": {"calculate_per_token_loss": True}}
SHARDED = {"ddp": {"use_distributed_optimizer": True}}
OVERLAPPED = {"ddp": {"use_distributed_optimizer": True, "overlap_grad_reduce": True}}
MOE = {"model": {"num_moe_experts": 4, "moe_router_topk": 2}}
Z_LOSS = {"model": MOE["model"] | {"moe_z_loss_coeff": 0.1}}


def _train(job):
    from mindspeed_ext.parity.multimodal import train

    return train(job)


def _train_strictly(job):
    make_strict()
    return _train(job)


def failures(folder, words, train=_train_strictly, **fields):
    fields = {"microbatches": 4, "micro_batch_size": 2, "seq_length": 8} | fields
    fields["model"] = {"num_layers": 2} | fields.get("model", {})
    job = MultimodalJob.for_config(configs.write(folder, words), **fields)
    return parity_report(job, train, _train).failures()


@pytest.mark.parametrize(
    ("words", "fields"),
    [
        pytest.param("vit:2 gpt:2,pp2", SHARDED, marks=pytest.mark.lane),
        ("vit:2,tp2 gpt:2,ep2", SP | MOE),
        ("vit:2,pp2 gpt:2", OVERLAPPED),
        ("vit:1 audio:1,frozen gpt:2,<vit+audio", PER_TOKEN),
        pytest.param(
            "vit:gpt,ahead2 gpt:4,tp2,pp2",
            SP | SHARDED | PER_TOKEN | {"balance": "samples"},
            marks=pytest.mark.lane,
        ),
        ("vit:gpt,cp2 audio:gpt,frozen gpt:2,<vit+audio", {"balance": "whole"} | Z_LOSS),
        ("vit:audio audio:2,frozen,span2 gpt:1,<vit+audio", {"micro_batch_size": 1}),
        ("vit:2,span2 gpt:2,cp2", {"micro_batch_size": 1, "balance": "whole"}),
    ],
)
def test_matches_one_process(tmp_path, words, fields):
    assert failures(tmp_path, words, **fields) == []


def _drawn(seed):
    """A layout of at most 6 ranks. Odd seeds share them."""
    draw = random.Random(seed).choice
    while True:
        (tp, pp, dp), (vit_tp, vit_pp, vit_dp) = ([draw([1, 2]) for _ in "tpd"] for _ in "ab")
        where = f"gpt,ahead{vit_dp}" if seed % 2 else vit_tp * vit_pp * vit_dp
        words = f"vit:{where},tp{vit_tp},pp{vit_pp} gpt:{tp * pp * dp},tp{tp},pp{pp}"
        if 4 <= configs.world_size(words) <= 6 and vit_tp * vit_pp > 1:
            return words, draw([{}, SP]) | draw([{}, PER_TOKEN]) | draw([{}, SHARDED])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "fields"),
    [
        ("vit:gpt,pp2,ahead2 gpt:4,pp2", {"micro_batch_size": 1, "balance": "whole"}),
        ("vit:3 gpt:2", {"micro_batch_size": 3} | PER_TOKEN),
        ("vit:2 audio:2,tp2 gpt:4,tp2,ep2,etp1,<vit+audio", SP | MOE | SHARDED),
        ("vit:2,pp2,frozen gpt:4,tp2,pp2", SP | {"microbatches": 1}),
        *map(_drawn, range(3)),
    ],
)
def test_sweep(tmp_path, words, fields):
    assert failures(tmp_path, words, **fields) == []


def _train_unscaled(job):
    from mindspeed_ext.dist_train.boundary import Sender

    gradients = Sender.gradients
    Sender.gradients = lambda self, sent, scale: gradients(self, sent, 1)
    return _train(job)


def test_a_wrongly_scaled_boundary_is_caught(tmp_path):
    found = failures(tmp_path, "vit:2 gpt:1", _train_unscaled)
    assert any(line.startswith("gradients") and "vit." in line for line in found)
