"""Training and checkpoints under `--expert-parallel-order`."""

import inspect
from dataclasses import replace
from functools import partial

import pytest

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity import Job
from tests.ranks import parity_report, run_ranks

EP_INSIDE = "ep-tp-dp-pp"
MOE = {"num_layers": 2, "num_moe_experts": 4, "moe_router_topk": 2}
TP2_EP2 = {
    "tensor_model_parallel_size": 2,
    "sequence_parallel": True,
    "expert_model_parallel_size": 2,
}
SHARDED = {"use_distributed_optimizer": True}
#: What Megatron 0.12 calls the optimizer formats.
OLD_NAMES = {
    "dp_reshardable": "dp_zero_gather_scatter",
    "fully_reshardable": "fully_sharded_model_space",
}


def job(world_size=4, order=EP_INSIDE, dispatcher="alltoall", flags=(), **layout):
    return Job(
        world_size,
        MOE,
        layout=TP2_EP2 | layout | {"moe_token_dispatcher_type": dispatcher},
        ddp=SHARDED,
        flags={"expert_parallel_order": order, **dict(flags)},
    )


slow = pytest.mark.slow


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(job(), id="alltoall", marks=pytest.mark.lane),
        pytest.param(job(dispatcher="allgather"), id="allgather"),
        pytest.param(job(flags={"optimization_level": 0}), id="stock-layers"),
        pytest.param(job(order="dp-ep", expert_tensor_parallel_size=1), id="dp-inside"),
        pytest.param(job(8, expert_model_parallel_size=4), id="ep4", marks=slow),
        pytest.param(job(8, "ep-dp-tp-pp"), id="dp-between", marks=slow),
        pytest.param(job(8, pipeline_model_parallel_size=2), id="pp2", marks=slow),
    ],
)
def test_training_matches_one_process(job):
    assert parity_report(job).failures() == []


def resume(job, folder, orders, sharding):
    """One step in the first order, a checkpoint, and the other steps in the second."""
    import torch.distributed as dist
    from megatron.core import dist_checkpointing, parallel_state

    from mindspeed_ext.parity.trainer import Trainer

    def state(trainer, **loading):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"dp_cp_group": group, "distrib_optim_sharding_type": sharding}
        model = trainer.chunks[0].sharded_state_dict(metadata=metadata)
        first = trainer.optimizer.chained_optimizers[0].sharded_state_dict
        how = {"metadata": metadata}
        if "metadata" not in inspect.signature(first).parameters:
            how = {"sharding_type": OLD_NAMES[sharding]}
        optimizer = trainer.optimizer.sharded_state_dict(model, **loading, **how)
        return {"model": model, "optimizer": optimizer}

    saving, loading = (replace(job, flags={"expert_parallel_order": order}) for order in orders)
    trainer = Trainer(saving)
    first_step = trainer.step(0)
    dist_checkpointing.save(state(trainer), str(folder))
    dist.barrier()
    parallel_state.destroy_model_parallel()
    trainer = Trainer(loading)
    trainer.step(7)  # leaves weights and optimizer state that the checkpoint must replace
    loaded = dist_checkpointing.load(state(trainer, is_loading=True), str(folder))
    trainer.chunks[0].load_state_dict(loaded["model"])
    trainer.optimizer.load_state_dict(loaded["optimizer"])
    return [first_step, *map(trainer.step, range(1, job.steps))]


@pytest.mark.parametrize(
    ("orders", "sharding"),
    [
        pytest.param((EP_INSIDE, None), "dp_reshardable", marks=pytest.mark.lane),
        pytest.param((None, EP_INSIDE), "dp_reshardable", marks=slow),
        pytest.param((EP_INSIDE, None), "fully_reshardable", marks=slow),
    ],
)
@pytest.mark.long
def test_a_torch_dist_checkpoint_resumes_under_the_other_order(tmp_path, orders, sharding):
    train = partial(resume, folder=tmp_path, orders=orders, sharding=sharding)
    assert parity_report(job(), train).failures() == []


def refusals():
    from megatron.core import parallel_state
    from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher

    from tests.patches.process_groups.worlds import fake_world

    def initialize(ep=2, order=EP_INSIDE, **flags):
        with settings.override(expert_parallel_order=order, **flags):
            parallel_state.initialize_model_parallel(
                2, expert_model_parallel_size=ep, create_gloo_process_groups=False
            )

    with fake_world(8):
        with pytest.raises(ConfigError, match="Use --ckpt-format torch_dist"):
            initialize(ckpt_format="torch", save="checkpoints")
        with pytest.raises(ConfigError, match="flex token dispatcher"):
            initialize(moe_token_dispatcher_type="flex")
        with pytest.raises(ConfigError, match="needs EP above 1"):
            initialize(ep=1, order="dp-tp")
        initialize()
        with pytest.raises(ConfigError, match="flex token dispatcher"):
            MoEFlexTokenDispatcher(2, [0, 1], config=None)


@pytest.mark.lane
def test_what_assumes_megatrons_order_is_refused():
    run_ranks(refusals, 1)
