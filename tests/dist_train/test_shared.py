"""Two sub-models on the same ranks, through megatron.core alone."""

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext import dist_train
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity.job import MultimodalJob
from tests.dist_train import configs
from tests.ranks import run_ranks


def _each_has_its_own_state():
    from megatron.core import parallel_state, tensor_parallel

    def draw():
        with tensor_parallel.get_cuda_rng_tracker().fork():
            return torch.rand([], device="cuda").item()

    assert dist_train.get_local_names() == ["vit", "gpt"]
    torch.manual_seed(3)
    with dist_train.use("vit"):
        assert dist_train.is_in_subworld("vit") and not dist_train.is_in_subworld("gpt")
        assert parallel_state.get_data_parallel_world_size() == 2
        assert dist_train.get_samples(4, 1) == [[dist.get_rank()], [dist.get_rank() + 2]]
        assert dist_train.get_num_microbatches(4, 1) == 2
        torch.rand(1 + dist.get_rank())
        first = draw()
    assert parallel_state.get_tensor_model_parallel_world_size() == 2
    assert dist_train.get_samples(4, 1) == [[0], [1], [2], [3]]
    assert torch.rand([]) == torch.rand([], generator=torch.Generator().manual_seed(3))
    dist.all_gather_object(drawn := [None, None], (first, draw()))
    assert [len(set(own)) for own in zip(*drawn, strict=True)] == [1, 2]  # TP ranks draw apart
    with pytest.raises(ConfigError, match=r"'vit'.*global batch size 3 is not divisible"):
        dist_train.get_samples(3, 1)


def _an_overflow_in_the_colocated_model_stops_both(trainer):
    colocated_model, seen = trainer.colocated_models["vit"], []
    for overflows in (True, False):
        trainer.forward_backward(0)
        if overflows:
            next(colocated_model.chunks[0].parameters()).main_grad.fill_(float("inf"))
        before = [next(each.chunks[0].parameters()).clone() for each in (colocated_model, trainer)]
        stepped = trainer.optimizer.step()[0]
        for each, old in zip((colocated_model, trainer), before, strict=True):
            moved = not torch.equal(old, next(each.chunks[0].parameters()))
            seen.append((stepped, moved, each.optimizer.get_loss_scale().item()))
    assert seen == [(False, False, 32)] * 2 + [(True, True, 32)] * 2
    with pytest.raises(ConfigError, match="the optimizer of 'gpt' steps it too"):
        colocated_model.optimizer.step()


def _checkpoints(trainer, root):
    from megatron.core import dist_checkpointing, parallel_state

    chunks = {"vit": trainer.colocated_models["vit"].chunks[0], "gpt": trainer.chunks[0]}

    def each(folder):
        for name, chunk in chunks.items():
            with dist_train.use(name):
                group = parallel_state.get_data_parallel_group(with_context_parallel=True)
                state = chunk.sharded_state_dict(metadata={"dp_cp_group": group})
                yield chunk, state, str(dist_train.get_checkpoint_folder(folder))

    for number in range(2):  # the second replaces the first
        trainer.step(number)
        with dist_train.saving(root, 5) as folder:
            for _, state, path in each(folder):
                dist_checkpointing.save(state, path)
    saved = trainer.weights()
    trainer.step(2)
    with dist_train.loading(root) as folder:
        for chunk, state, path in each(folder):
            chunk.load_state_dict(dist_checkpointing.load(state, path))
    assert all(torch.equal(a.data, b.data) for a, b in zip(saved, trainer.weights(), strict=True))


def _all(job, root):
    from mindspeed_ext.parity.multimodal import MultimodalTrainer

    trainer = MultimodalTrainer(job)
    _each_has_its_own_state()
    _an_overflow_in_the_colocated_model_stops_both(trainer)
    _checkpoints(trainer, root)


@pytest.mark.lane
def test_state_overflow_and_checkpoints(tmp_path):
    job = MultimodalJob.for_config(
        configs.write(tmp_path, "vit:gpt gpt:2,tp2"),
        model={"num_layers": 1},
        layout={"fp16": True, "params_dtype": torch.float16},
        update={"initial_loss_scale": 64, "hysteresis": 1},
        micro_batch_size=1,
    )
    run_ranks(_all, 2, job, tmp_path / "saved")
    found = {str(path.relative_to(tmp_path / "saved")) for path in tmp_path.glob("saved/*/*")}
    assert found == {"vit/iter_0000005", "gpt/iter_0000005"}
