"""Real NPU tensors, through torch_npu's own checks, autograd and HCCL, down to empty kernels.

No value means anything here. What counts is that nothing raises, and which kernels are launched.
"""

import importlib
import os
import runpy
import sys

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext import ops
from mindspeed_ext.local_ranks import loopback_environment
from mindspeed_ext.parity import Job
from mindspeed_ext.patches import release
from tests.npu_wheel import ROOT, stubs, with_torch_npu

DENSE = ["FlashAttentionScore", "RmsNorm", "SwiGlu", "RotaryPositionEmbedding"]


def start():
    importlib.import_module("mindspeed_ext.megatron_adaptor")
    os.environ.update(loopback_environment())
    # Objects go over gloo: their bytes would not survive the empty kernels.
    dist.init_process_group("cpu:gloo,npu:hccl", store=dist.HashStore(), rank=0, world_size=1)


def assert_launched(kernels):
    """Each kernel, in some version, and its gradient."""
    torch.npu.synchronize()
    called = {name.removeprefix("aclnn").removesuffix("V2") for name in stubs.called()}
    assert {kernel + end for kernel in kernels for end in ("", "Grad")} <= called


@pytest.mark.lane
@with_torch_npu(npus=1)
def test_torch_npu_accepts_every_call_of_the_self_test():
    from mindspeed_ext.doctor import operators

    start()
    findings = [f for f in operators.check() if "dropped" not in f.detail]
    assert [f for f in findings if not f.detail.startswith("relative error")] == []
    assert_launched(DENSE)
    assert {"aclnnFlashAttentionVarLenScore", "aclnnGroupedMatmulV5"} <= stubs.called()


@pytest.mark.lane
@with_torch_npu(npus=1)
def test_the_operators_whose_limits_depend_on_values():
    from mindspeed_ext.ops.npu import experts, loss

    start()
    experts._top_k, loss._fits = lambda *args: 2, lambda *args: True
    tokens = torch.ones(6, 8, dtype=torch.bfloat16).cuda().requires_grad_()
    permuted, order = ops.permute(tokens, torch.ones(6, 2, dtype=torch.bool).cuda())
    losses = ops.cross_entropy(ops.unpermute(permuted, order, 6), torch.arange(6).cuda())
    losses.sum().backward()
    assert [t.shape for t in (permuted, order, losses, tokens.grad)] == [
        (12, 8),
        (12,),
        (6,),
        (6, 8),
    ]
    assert_launched(["MoeTokenPermute", "MoeTokenUnpermute", "CrossEntropyLoss"])


@pytest.mark.lane
@with_torch_npu(npus=1)
def test_megatron_takes_a_step():
    start()
    from mindspeed_ext.parity import trainer

    model = {"num_layers": 1, "bf16": True, "params_dtype": torch.bfloat16}
    model |= {"attention_dropout": 0.1, "hidden_dropout": 0.1}
    trainer.train(
        Job(model=model, ddp={"use_distributed_optimizer": True}, steps=1, microbatches=1)
    )
    assert_launched(DENSE)


FLAGS = """
    --num-layers 1 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --bf16 --swiglu
    --max-position-embeddings 32 --normalization RMSNorm --position-embedding-type rope
    --disable-bias-linear --micro-batch-size 2 --train-iters 2 --lr 1e-3 --log-interval 1
    --mock-data --tokenizer-type NullTokenizer --vocab-size 255 --num-workers 0 --split 90,5,5
    --eval-iters 1 --eval-interval 10 --use-distributed-optimizer --exit-signal-handler
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
    --no-check-for-nan-in-loss-and-grad --save saved --save-interval 2
"""


@pytest.mark.slow
@pytest.mark.skipif(not release.at_least("0.21"), reason="the example needs megatron-core 0.21")
@with_torch_npu(npus=1)
@pytest.mark.long
def test_megatrons_training_loop_runs_to_a_checkpoint(tmp_path):
    start()
    os.chdir(tmp_path)
    sys.argv = [str(ROOT / "examples" / "pretrain_gpt.py"), *FLAGS.split()]
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert_launched(DENSE)
    assert (tmp_path / "saved" / "latest_checkpointed_iteration.txt").read_text() == "2"
