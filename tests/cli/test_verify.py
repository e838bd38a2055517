"""`mindspeed-ext verify`, from the flags of real launch lines."""

import os
import subprocess
import sys
from functools import partial

import pytest

from mindspeed_ext.cli import main
from mindspeed_ext.cli.verify import prepare
from mindspeed_ext.dist_train import config_file
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release
from mindspeed_ext.verify import run
from tests.dist_train import configs
from tests.training.launch import BASE, LLAMA

lane, slow = pytest.mark.lane, pytest.mark.slow
MOE = "--num-experts 64 --moe-router-topk 6 --moe-shared-expert-intermediate-size 2048"

PLANTED = """
from mindspeed_ext.features import Feature

def halve_one_gradient(original, models, *args, **kwargs):
    from megatron.core import parallel_state
    original(models, *args, **kwargs)
    weight = models[0].module.decoder.layers[1].mlp.linear_fc2.weight
    weight.main_grad /= parallel_state.get_data_parallel_world_size()

class Planted(Feature):
    name = "planted"

    def register_patches(self, patch_manager, args):
        target = "megatron.core.distributed.finalize_model_grads"
        patch_manager.register_patch(target, halve_one_gradient, mode="wrap", reason="A bug.")
"""


def verify(capsys, line):
    code = main(["verify", *line.split()])
    captured = capsys.readouterr()
    return code, captured.out + captured.err


@lane
def test_a_pasted_launch_line_is_verified(capsys):
    line = (
        f"--world-size 2 {BASE} {LLAMA} --tensor-model-parallel-size 2 --sequence-parallel --bf16"
    )
    code, out = verify(capsys, line)
    assert code == 0, out
    assert "dense tp 2 x" in out and "The layout matches." in out
    assert all(f"\n  {kind} " in out for kind in ("loss", "gradients", "norm", "weights"))
    assert "Not part of the check:" in out and "--bf16" in out and "--swiglu" not in out


@pytest.mark.parametrize(
    ("line", "shrunk"),
    [
        pytest.param(
            f"512 {LLAMA} {MOE} --tensor-model-parallel-size 4 --sequence-parallel --qk-layernorm "
            "--expert-model-parallel-size 32 --expert-tensor-parallel-size 1 --moe-layer-freq 2 "
            "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
            "world-size 512 -> 4, DP 128 -> 2, tensor-model-parallel-size 4 -> 2",
            id="moe",
        ),
        pytest.param(
            "64 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 4 "
            "--context-parallel-size 32 --context-parallel-algo hybrid_cp_algo "
            "--ulysses-degree-in-cp 8 --calculate-per-token-loss --recompute-activations",
            "context-parallel-size 32 -> 4",
            id="hybrid-cp",
            marks=slow,
        ),
        pytest.param(
            "32 --tensor-model-parallel-size 16 --tp-2d --tp-x 8 --tp-y 2 "
            "--pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 3",
            "tp-x 8 -> 2",
            id="tp-2d",
            marks=slow,
        ),
    ],
)
def test_a_large_job_is_shrunk_and_told_how(capsys, line, shrunk):
    code, out = verify(capsys, f"--world-size {line}")
    assert code == 0, out
    assert shrunk in out


def test_the_tiny_job_has_every_kind_of_attention_and_the_replicas(tmp_path):
    line = (
        "--world-size 4 --context-parallel-size 2 --cp-comm-type p2p a2a all_gather p2p "
        "--num-layers 4 --zero-stage 1 --enable-high-availability"
    )
    job, _ = prepare(line.split(), tmp_path)
    assert job.layout["cp_comm_type"] == ["p2p", "a2a", "all_gather"]
    assert job.ddp["num_distributed_optimizer_instances"] == 2


def test_sub_models_are_shrunk_and_verified(capsys, tmp_path):
    path = configs.write(tmp_path, "vit:24 gpt:8,tp8")
    _, out = verify(
        capsys, f"--world-size 32 --dist-train --dist-train-config {path} --ffn-hidden-size 20"
    )
    assert "'gpt': --ffn-hidden-size 20" in out
    code, out = verify(capsys, f"--world-size 32 --dist-train --dist-train-config {path} {LLAMA}")
    assert code == 0, out
    assert "vit: world-size 24 -> 2" in out and "2 sub-models on 4 ranks" in out


def test_an_encoders_ep_needs_experts_and_is_left_out(capsys, tmp_path):
    path = configs.write(tmp_path, "vit:2,ep2 gpt:2,ep2")
    line = f"--world-size 4 --dist-train --dist-train-config {path}"
    with pytest.raises(ConfigError, match="'vit': expert_model_parallel_size is 2, but it has no"):
        prepare(line.split(), tmp_path)
    job, _ = prepare(f"{line} --num-experts 4".split(), tmp_path)
    tiny = config_file.read(job.flags["dist_train_config"])
    assert [model.expert_model_parallel_size for model in tiny.models] == [1, 2]
    assert "Not part of the check: vit.expert_model_parallel_size" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("6 --tensor-model-parallel-size 4", "world size 6"),
        ("64 --pipeline-model-parallel-size 8 --num-layers 30", "--num-layers 30"),
        ("64 --tensor-model-parallel-size 8 --num-attention-heads 12", "--num-attention-heads 12"),
        ("64 --micro-batch-size 2 --global-batch-size 64", "--global-batch-size 64"),
        ("2 --multi-latent-attention", "no tiny model for --multi-latent-attention"),
        ("2 --use-megatron-fsdp", "no tiny model for --use-megatron-fsdp"),
        ("3 --enable-high-availability", "DP x CP size 3"),
        ("2 --tensor-model-paralel-size 2", "did you mean --tensor-model-parallel-size?"),
        ("2 --context_parallel_size=2", "did you mean --context-parallel-size?"),
        ("2 --freeze embeding", "--freeze embeding is part of no key"),
        ("2 --freeze weight bias", "every parameter is frozen"),
        ("2 --position-embedding-type relative", "has no relative positions"),
        ("2 --position-embedding-type sine", "invalid choice: 'sine'"),
        ("2 $MODEL_ARGS", "$MODEL_ARGS was not expanded"),
        ("2 --recompute-granularity full", "Megatron refuses this job"),
        ("2 --zero-stage 2 --pipeline-model-parallel-size 2", "--zero-stage 2"),
    ],
)
def test_what_cannot_work_is_refused_by_name(capsys, line, cause):
    code, out = verify(capsys, f"--world-size {line}")
    assert (code, cause in out) == (2, True), out


def test_a_planted_scaling_bug_is_caught_and_named(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    (info := tmp_path / "planted-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: planted\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[mindspeed_ext.features]\nplanted = planted:Planted\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-m", "mindspeed_ext", "verify", "--world-size", "2"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1, result.stderr
    mismatch = result.stdout.splitlines()[-1]
    assert mismatch.startswith("MISMATCH") and "mlp.linear_fc2.weight[1]" in mismatch


@lane
def test_the_tiny_job_has_the_defaults_of_this_release(tmp_path):
    job, _ = prepare(["--world-size", "1", "--num-experts", "2"], tmp_path)
    usual = "alltoall" if release.at_least("0.21") else "allgather"
    assert job.layout["moe_token_dispatcher_type"] == usual


@lane
def test_losses_documents_and_frozen_parts_are_kept(capsys):
    line = (
        f"--world-size 2 {LLAMA} --context-parallel-size 2 --num-experts 8 --mtp-num-layers 3 "
        "--moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.01 "
        "--moe-z-loss-coeff 0.001 --reset-attention-mask --freeze embedding linear_qkv"
    )
    code, out = verify(capsys, line)
    assert code == 0 and "Not part of the check" not in out, out
    assert (
        "With uneven loss masks, masked documents, auxiliary loss, z-loss, "
        "multi-token prediction, frozen embedding and linear_qkv."
    ) in out


def test_a_gradient_that_is_zero_but_for_rounding_is_no_mismatch(capsys):
    """Without rotary positions, the softmax cancels the bias of the keys' norm."""
    code, out = verify(capsys, "--world-size 2 --tensor-model-parallel-size 2 --qk-layernorm")
    assert code == 0, out


def later_stages_see_one_document():
    from megatron.core.transformer.transformer_block import TransformerBlock

    def forget(block, *args, **kwargs):
        if not block.pre_process:
            packing = kwargs["packed_seq_params"]
            for name in ("q", "kv", "q_padded", "kv_padded"):
                setattr(packing, f"cu_seqlens_{name}", packing.cu_seqlens_q[[0, -1]])
        return stock(block, *args, **kwargs)

    stock, TransformerBlock.forward = TransformerBlock.forward, forget


def recomputation_cuts_the_graph():
    from mindspeed_ext.patches.megatron_fixes import recompute

    recompute._starts_the_graph = lambda inputs: False


def norms_are_not_summed_over_tp():
    from mindspeed_ext.patches.compatibility import norms

    def unmark(norm, x):
        norm.weight.sequence_parallel = False
        return stock(norm, x)

    stock, norms.LayerNorm.forward = norms.LayerNorm.forward, unmark


def each_rank_divides_by_its_own_tokens():
    from mindspeed_ext.patches.context_parallel import batches

    batches.is_local = lambda config: False


def layer_norm_has_another_epsilon():
    from mindspeed_ext.patches.compatibility import norms

    stock = norms.LayerNorm.__init__
    norms.LayerNorm.__init__ = lambda norm, size, eps: stock(norm, size, 0.5)


def train_with(fault, *args):
    fault()
    return run._train(*args)


@pytest.mark.parametrize(
    ("fault", "line", "named"),
    [
        (later_stages_see_one_document, "2 --pipeline-model-parallel-size 2 --sft", "loss: "),
        (
            recomputation_cuts_the_graph,
            "1 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
            "gradients: 1.00e+00 at frozen embedding, step 1",
        ),
        (
            norms_are_not_summed_over_tp,
            "2 --tensor-model-parallel-size 2 --sequence-parallel",
            "norm_weight",
        ),
        (each_rank_divides_by_its_own_tokens, "2 --context-parallel-size 2", "gradients: "),
        (layer_norm_has_another_epsilon, "1", "loss: "),
    ],
)
def test_a_fault_that_both_runs_have_in_their_code_is_caught(
    capsys, monkeypatch, fault, line, named
):
    assert verify(capsys, f"--world-size {line}")[0] == 0
    monkeypatch.setattr(run, "_train", partial(train_with, fault))
    code, out = verify(capsys, f"--world-size {line}")
    assert code == 1 and named in out.partition("MISMATCH")[2], out
