"""A program of verl's alone, which never names mindspeed_ext: `python verl_job.py FOLDER`.

For each model it writes to FOLDER/NAME.pt what the engine that verl uses on NPUs computed.
"""

import functools
import os
import sys
from pathlib import Path

import torch
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.workers.config import HFModelConfig, McoreEngineConfig, McoreOptimizerConfig
from verl.workers.engine import EngineRegistry
from verl.workers.utils.losses import sft_loss

# isort: split
from megatron.core import parallel_state, tensor_parallel

#: As verl's defaults and examples have them, and one flag of ours.
OVERRIDES = {
    "attention_backend": "flash",
    "use_flash_attn": True,
    "apply_rope_fusion": True,
    "persist_layer_norm": True,
    "gradient_accumulation_fusion": True,
    "moe_permute_fusion": True,
    "hccl_group_buffer": "tp:7;cp:7",
}
LAYOUTS = {
    "qwen3_moe": {
        "tensor_model_parallel_size": 2,
        "expert_model_parallel_size": 2,
        "expert_tensor_parallel_size": 1,
    },
    "qwen2": {"context_parallel_size": 2},
    "llama": {"pipeline_model_parallel_size": 2},
}
TEXTS = [torch.arange(start, start + length) * 5 % 64 for start, length in ((1, 13), (20, 6))]


def batch():
    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    tensors = {
        "input_ids": nested(TEXTS),
        "position_ids": nested(torch.arange(len(text)) for text in TEXTS),
        "loss_mask": nested((torch.arange(len(text)) > 0).long() for text in TEXTS),
    }
    options = {"temperature": 1.0, "use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2}
    return tensordict_utils.get_tensordict(tensors, options)


def train(folder, name):
    engine = EngineRegistry.new(
        "language_model",
        "megatron",
        HFModelConfig(path=str(folder / name)),
        McoreEngineConfig(
            vanilla_mbridge=True, override_transformer_config=OVERRIDES, **LAYOUTS[name]
        ),
        McoreOptimizerConfig(lr=1e-2, total_training_steps=3, lr_warmup_steps=0),
        CheckpointConfig(),
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1)  # verl does so only on an accelerator
    engine.initialize()
    weights = {key: value.clone() for key, value in engine.get_per_tensor_param()[0]}
    loss = functools.partial(sft_loss, None)
    with engine.train_mode():
        steps = [engine.train_batch(batch(), loss) for _ in range(3)]
    if engine.is_mp_src_rank_with_outputs():
        result = {
            "texts": TEXTS,
            "weights": weights,
            "losses": [sum(step["loss"]) for step in steps],
            "norm": float(steps[0]["metrics"]["grad_norm"]),
        }
        torch.save(result, folder / f"{name}.pt")
    parallel_state.destroy_model_parallel()


def rank_main(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    for name in LAYOUTS:
        train(folder, name)
    torch.distributed.barrier()


if __name__ == "__main__":
    import verl.models.mcore.mbridge  # noqa: F401  # once, for both ranks

    # isort: split
    from verl.models.mcore import util

    util.is_npu_available, real = True, util.is_npu_available
    util.preprocess_for_mindspeed(None, None, None, 0)  # as for every microbatch on an NPU
    util.is_npu_available = real
    torch.multiprocessing.start_processes(rank_main, (Path(sys.argv[1]),), 2, start_method="fork")
