"""Model options and layouts that meet in one job, against one process and against formulas."""

from dataclasses import replace

import pytest

from tests.parity import options
from tests.parity.test_formulas import wrong
from tests.ranks import parity_report

#: Each of these has gone wrong on some release.
KNOWN = [
    # Recomputation after frozen layers
    "frozen-embedding recompute",
    "frozen-but-mlp expert-bias recompute-block pp",
    "frozen-but-mlp biases recompute-parts",
    "frozen-layers mtp recompute",
    "frozen-embedding aux-loss recompute-experts",
    # Sums and marks under TP
    "mtp gathered-logits tp",
    "gathered-logits sp",
    "softmax-learnable one-query-group output-gate tp",
    # Token counts
    "mtp cp",
    "mtp per-token dp",
    "mtp per-token packed cp",
    "global-aux-loss padded dp",
    "aux-loss z-loss per-token padded sp",
    "z-loss seq-aux-loss expert-bias padded sp pp",
    "seq-aux-loss per-token cp",
    "mtp z-loss padded rope-skipped recompute-block sp",
    "mtp z-loss padded recompute",
    # Stages that hold different kinds of parameters
    "tied frozen-embedding vpp",
    "tied mtp pp",
    "experts-alternate pp ep",
    # Options that drop each other
    "window documents",
    "learned-positions mtp",
    "biases fused-activation experts",
]


def check(names):
    assert not parity_report(options.job(names)).failures()
    assert not wrong(names)


@pytest.mark.lane
@pytest.mark.parametrize("names", list(filter(options.possible, KNOWN)))
def test_a_job_that_megatron_gets_wrong(names):
    check(names)


@pytest.mark.slow
@pytest.mark.parametrize("names", list(options.covering(seed=0)))
def test_every_pair(names):
    check(names)


def _train_freezing_the_first_stage(job):
    from mindspeed_ext.parity.trainer import Trainer

    class Freezing(Trainer):
        def build(self):
            config, chunks = super().build()
            if chunks[0].pre_process:
                chunks[0].embedding.requires_grad_(False)
            return config, chunks

    return [Freezing(replace(job, freeze=())).step(0)]


@pytest.mark.lane
def test_freezing_a_tied_embedding_freezes_the_last_stages_copy():
    job = options.job("tied frozen-embedding pp", ddp={"use_distributed_optimizer": True})
    assert not parity_report(job, _train_freezing_the_first_stage).failures()
