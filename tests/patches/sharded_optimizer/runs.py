"""Many training runs in one world of ranks, and their comparison."""

from dataclasses import replace

import torch

from mindspeed_ext.parity import Job, compare

SHARDED = {"use_distributed_optimizer": True}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 4000}
OFFLOAD = {"optimizer_cpu_offload": True}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
FP16 = {"fp16": True, "params_dtype": torch.float16}
TIED = {"share_embeddings_and_output_weights": True, "position_embedding_type": "learned_absolute"}
CP = {"context_parallel_size": 2}
UNCLIPPED = {"clip_grad": 1e9}
SMALL = Job(2, model={"num_layers": 1}, steps=2)
_built = []


def job(**fields):
    return replace(SMALL, **fields)


def trainer(job):
    """Jobs with the degrees of the one before keep its groups: each costs gloo a busy thread."""
    from megatron.core import parallel_state

    from mindspeed_ext.parity import model
    from mindspeed_ext.parity.trainer import Trainer

    class Reusing(Trainer):
        def build(self):
            degrees = {
                name: size
                for name, size in (job.layout | job.ddp).items()
                if "parallel_size" in name or "instances" in name
            }
            if _built[-1:] == [degrees]:
                config = model.transformer_config(job)
                return config, model.build_chunks(job, config)
            parallel_state.destroy_model_parallel()
            _built.append(degrees)
            return super().build()

    return Reusing(job)


def train(job):
    run = trainer(job)
    return [run.step(number) for number in range(job.steps)]


def train_all(jobs, train=train):
    return {name: train(job) for name, job in jobs.items()}


def train_through_an_overflow(job):
    """In the second step, one gradient is infinite on the last rank. Also returns the scales."""
    from mindspeed_ext.megatron_adaptor import repatch

    run, steps, scales = trainer(job), [], []
    repatch({})  # as for a second model; the first goes on as it was built
    is_last = torch.distributed.get_rank() == job.world_size - 1

    def spoil(module, inputs, output):
        if is_last and len(steps) == 1:
            output.register_hook(lambda grad: grad * torch.inf)

    # The first layer's gradients stay finite, and so do some ranks' shards.
    run.chunks[0].embedding.register_forward_hook(spoil)
    for number in range(job.steps):
        steps.append(run.step(number))
        scales.append(float(run.optimizer.get_loss_scale()))
    return steps, scales


def differing(steps, others, kinds=("gradients", "weights")):
    """The tensors that are not the same bit for bit."""
    return [
        f"step {number}, {kind}, {piece.key}"
        for number, (step, other) in enumerate(zip(steps, others, strict=True))
        for kind in kinds
        for piece, reference in zip(getattr(step, kind), getattr(other, kind), strict=True)
        if not torch.equal(piece.data, reference.data)
    ]


def errors(steps, others):
    """The largest relative error of each kind."""
    return {kind: error for kind, (error, _) in compare(steps, [others]).worst.items()}
