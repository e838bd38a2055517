"""`dist_checkpointing` and Megatron's optimizers, which every release's wheel has."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity.compare import compare
from mindspeed_ext.parity.job import Job
from tests.checkpoints import accelerators, core
from tests.checkpoints.loop import Outcome, assert_identical, record_state
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane

MOE = Job(model={"num_layers": 2, "num_moe_experts": 2}, microbatches=2, steps=4)
# Several buckets, each of them padded.
SHARDED = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "bucket_size": 3000}
LAYOUTS = [
    {"pipeline_model_parallel_size": 2},
    {"expert_model_parallel_size": 2},
    {"tensor_model_parallel_size": 2, "sequence_parallel": True},
]


def _one_step_a_layout(folder, numbers):
    """With the plain optimizer and the distributed one; the fused operators come and go."""
    runs = [], []
    for number in numbers:
        for kind, ddp in enumerate(({}, SHARDED)):
            layout = LAYOUTS[number] if number < len(LAYOUTS) else {}
            job = replace(MOE, layout=layout, ddp=ddp, flags={"optimization_level": number % 2})
            trainer = core.load(job, folder / f"{kind}-{number}") if number else core.start(job)
            runs[kind].append(trainer.step(number))
            core.save(trainer, folder / f"{kind}-{number + 1}")
    return runs


def _finish(folder):
    oracle = core.start(MOE.oracle())
    return [oracle.step(number) for number in range(4)], _one_step_a_layout(folder, [3])


@pytest.mark.smoke
def test_a_run_that_changes_layout_at_every_step_follows_one_process(tmp_path):
    ranks = run_ranks(_one_step_a_layout, 2, tmp_path, range(3))
    ((oracle, alone),) = run_ranks(_finish, 1, tmp_path)
    for kind in range(2):
        assert compare(oracle[:3], [runs[kind] for runs in ranks]).failures() == []
        assert compare(oracle[3:], [alone[kind]]).failures() == []


def _outcome(trainer, number):
    step = trainer.step(number)
    record_state(outcome := Outcome(step.losses, step.weights), trainer.optimizer)
    return outcome


def _half(ddp=None, scale=2.0**10, **fields):
    half = {"fp16": True, "params_dtype": torch.float16}
    scaling = {"fp16": True, "initial_loss_scale": scale, "loss_scale_window": 1, "hysteresis": 1}
    return Job(model={"num_layers": 2, **half}, update=scaling, ddp=ddp or {}, **fields)


def _whole_and_resumed(folder):
    found = []
    # The first overflows before it saves, so that Adam has taken no step.
    for number, job in enumerate([_half(scale=2.0**40, layout=LAYOUTS[0]), _half(SHARDED)]):
        trainer = core.start(job)
        trainer.step(0)
        core.save(trainer, folder / str(number))
        whole = _outcome(trainer, 1)
        found.append((whole, _outcome(core.load(job, folder / str(number)), 1)))
    return found


def test_the_same_layout_continues_bit_for_bit(tmp_path):
    overflowed, sharded = zip(*run_ranks(_whole_and_resumed, 2, tmp_path), strict=True)
    for ranks, scale in ((sharded, 2.0**12), (overflowed, 2.0**38)):
        whole, resumed = zip(*ranks, strict=True)
        assert_identical(resumed, whole)
        assert resumed[0].loss_scale == scale


def _as_transformer_engine(state):
    """Its name for the norm before the experts, and its Adam's step and switches."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    for shard in (value for value in nested_values(state) if hasattr(value, "key")):
        shard.key = shard.key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
    adam = state["optimizer"]["optimizer"]
    step = int(adam["state"].pop("common_step"))
    for group in adam["param_groups"]:
        del group["amsgrad"], group["maximize"]
        group.update(step=step, bias_correction=True)


def _as_npu(state):
    scaler = state["optimizer"]["grad_scaler"]
    scaler["scale"] = accelerators.NpuTensor(scaler["scale"])


def _from_accelerators(folder):
    job = _half()
    job.model.update(num_moe_experts=2)
    trainer = core.start(job)
    trainer.step(0)
    with accelerators.tagged("cuda:3"):
        core.save(trainer, folder / "cuda", _as_transformer_engine)
    with accelerators.tagged("npu:1"), accelerators.torch_npu_names():
        core.save(trainer, folder / "npu", _as_npu)
    whole = _outcome(trainer, 1)
    return whole, [_outcome(core.load(job, folder / name), 1) for name in ("cuda", "npu")]


def test_checkpoints_in_the_form_that_accelerators_write_continue_on_the_cpu(tmp_path):
    ((whole, resumed),) = run_ranks(_from_accelerators, 1, tmp_path)
    assert_identical(resumed, [whole, whole])


def _refusals(folder):
    job = Job(model={"num_layers": 1})
    core.save(core.start(job), folder / "whole")
    found = {}
    for path in (folder / "whole").iterdir():
        copy = shutil.copytree(folder / "whole", folder / "copy", dirs_exist_ok=True)
        os.truncate(copy / path.name, path.stat().st_size // 2)
        with pytest.raises(ConfigError) as error:
            core.load(job, copy)
        found[str(copy / path.name)] = str(error.value)
    return found


def test_each_truncated_file_is_refused_by_name(tmp_path):
    (found,) = run_ranks(_refusals, 1, tmp_path)
    assert len(found) >= 3
    for path, message in found.items():
        assert f"{path} is truncated" in message


def _tied_with_multi_token_prediction():
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    from mindspeed_ext.parity.model import transformer_config
    from mindspeed_ext.patches.chunks import shards

    parallel_state.initialize_model_parallel(1, 2)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = transformer_config(Job(model={"mtp_num_layers": 1}, layout=LAYOUTS[0]))
    spec, last = gpt_layer_specs.get_gpt_decoder_block_spec(config, False), dist.get_rank() == 1
    model = GPTModel(
        *(config, spec, 32, 8, not last, last),
        position_embedding_type="rope",
        share_embeddings_and_output_weights=True,
        mtp_block_spec=gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False),
    )
    return {shard.key for shard in shards([model])} | dict(model.named_parameters()).keys()


def test_a_last_stage_that_has_the_embedding_has_no_output_weight():
    for names in run_ranks(_tied_with_multi_token_prediction, 2):
        assert "embedding.word_embeddings.weight" in names
        assert "output_layer.weight" not in names
