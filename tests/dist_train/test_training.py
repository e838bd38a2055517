"""`get_forward_backward_func()` alone, on a model without attention, which can use CP."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from tests.dist_train import configs
from tests.dist_train.strict import make_strict
from tests.ranks import RankError, run_ranks

LENGTH, SAMPLES, WIDTH, MICROBATCHES = 8, 2, 4, 3


def weight(name, stage):
    seed = torch.Generator().manual_seed(ord(name) + 1000 * stage)
    return torch.randn(WIDTH, WIDTH, generator=seed) / 2


def data(microbatch):
    """Inputs [s, b, h], and a mask that gives samples and CP ranks uneven counts."""
    seed = torch.Generator().manual_seed(microbatch)
    x = torch.randn(LENGTH * (1 + microbatch % 2), SAMPLES, WIDTH, generator=seed)
    return x, x[..., 0] > -0.5


class Stage(torch.nn.Module):
    share_embeddings_and_output_weights = False
    pre_process = True

    def __init__(self, config, name, stage):
        super().__init__()
        self.config, self.model_type = config, None
        self.weight = torch.nn.Parameter(weight(name, stage).to(config.params_dtype))

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def forward(self, x):
        x = x if self.received is None else self.received
        return torch.tanh(x.to(self.weight.dtype) @ self.weight)


class Run:
    def __init__(self, path, per_token=False, fixed="", **optimizer):
        from megatron.core import distributed, parallel_state
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer import TransformerConfig

        from mindspeed_ext import dist_train, megatron_adaptor

        parallel_state.destroy_model_parallel()
        megatron_adaptor.configure(dist_train=True, dist_train_config=path)
        parallel_state.initialize_model_parallel()
        self.own = own = dist_train.get_dist_model_config()
        dtype = torch.float16 if optimizer.get("fp16") else torch.float32
        shape = {"num_layers": 2, "hidden_size": WIDTH, "num_attention_heads": 1}
        self.config = config = TransformerConfig(
            **shape,
            **own.degrees,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            calculate_per_token_loss=per_token,
            finalize_model_grads_func=distributed.finalize_model_grads,
        )
        self.stage = Stage(config, own.name, parallel_state.get_pipeline_model_parallel_rank())
        self.stage.requires_grad_(own.name != fixed)
        ddp = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        self.model = distributed.DistributedDataParallel(config, ddp, self.stage)
        if not own.forward_only:
            settings = OptimizerConfig(lr=0.1, params_dtype=dtype, **optimizer)
            self.optimizer = get_megatron_optimizer(settings, [self.model])
            config.grad_scale_func = self.optimizer.scale_loss

    def forward_backward(self, forward_only=False, microbatches=MICROBATCHES):
        from megatron.core.pipeline_parallel import get_forward_backward_func

        from mindspeed_ext import dist_train

        self.model.zero_grad_buffer()
        return get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=map(data, range(microbatches)),
            model=self.model,
            num_microbatches=microbatches,
            seq_length=LENGTH,
            micro_batch_size=dist_train.get_micro_batch_size(SAMPLES // self._main_dp()),
            forward_only=forward_only,
        )

    def _main_dp(self):
        from mindspeed_ext.dist_train import state

        return state.session.placement.layouts[state.config.main.name].dp

    def _forward(self, batches, model):
        from megatron.core import parallel_state as mpu

        from mindspeed_ext import dist_train
        from mindspeed_ext.patches import release

        dp, cp = mpu.get_data_parallel_world_size(), mpu.get_context_parallel_world_size()
        x, mask = (t.chunk(dp, 1)[mpu.get_data_parallel_rank()] for t in next(batches))
        count, at = mask.sum().int(), mpu.get_context_parallel_rank()
        x, mask = (torch.cat([t.chunk(2 * cp)[at], t.chunk(2 * cp)[-1 - at]]) for t in (x, mask))
        y = model(sum(dist_train.get_inputs().values(), x))
        if not dist_train.is_pipeline_last_stage(is_global=True):
            return dist_train.Output(y, split="cp", deliver="cp"), None

        def loss(y):
            total = (y.float().square().sum(-1) * mask).sum()
            if not self.config.calculate_per_token_loss:
                return total * dp, {"loss": total.item()}
            return total, mask.sum().int() if release.at_least("0.13") else count, {}

        return y, loss


def one_process(words, per_token):
    """Each weight's gradient, by plain autograd; and the summed loss."""
    entries, weights, total, tokens = configs.entries(words), {}, 0, 0
    for x, mask in map(data, range(MICROBATCHES)):
        outputs = {}
        for entry in entries:
            y = sum((outputs[name] for name in entry.get("inputs", ())), x)
            for stage in range(entry.get("pipeline_model_parallel_size", 1)):
                key = entry["name"], stage
                y = torch.tanh(y @ weights.setdefault(key, weight(*key).requires_grad_()))
            outputs[entry["name"]] = y
        total, tokens = total + (y.square().sum(-1) * mask).sum(), tokens + mask.sum()
    (total / (tokens if per_token else MICROBATCHES)).backward()
    return {key: tensor.grad for key, tensor in weights.items()}, total.item()


def _gradients(path, per_token):
    from megatron.core import parallel_state

    make_strict()
    run = Run(path, per_token)
    key = run.own.name, parallel_state.get_pipeline_model_parallel_rank()
    evaluated = run.forward_backward(forward_only=True)
    parameter = run.stage.weight
    if run.own.forward_only:
        run.forward_backward()
        assert not parameter.requires_grad and not hasattr(parameter, "main_grad")
        return key, None, 0
    assert not parameter.main_grad.any()
    run.forward_backward()
    return key, parameter.main_grad.clone(), sum(report.get("loss", 0) for report in evaluated)


@pytest.mark.parametrize(
    ("words", "per_token"),
    [
        ("a:2,cp2 b:2,<a", False),
        pytest.param("a:2,cp2 b:2,cp2,<a", True, marks=pytest.mark.lane),
        ("a:1 b:2,cp2,<a", False),
        ("f:1,frozen a:1,<f b:2,pp2,<a c:2,<a+b+f", False),
    ],
)
def test_gradients_and_evaluation_on_a_backend_that_never_buffers(tmp_path, words, per_token):
    expected, loss = one_process(words, per_token)
    path = configs.write(tmp_path, words)
    found = run_ranks(_gradients, configs.world_size(words), path, per_token, timeout=100)
    for key, gradient, _ in found:
        if key[0] != "f":
            torch.testing.assert_close(gradient, expected[key])
    if not per_token:
        assert sum(part for _, _, part in found) == pytest.approx(loss)


def _overflow(path):
    run, seen = Run(path, fp16=True, initial_loss_scale=64, hysteresis=1), []
    for step in range(3):
        run.forward_backward()
        if step == dist.get_rank():
            run.stage.weight.main_grad[0, 0] = float("inf")
        before = run.stage.weight.clone()
        stepped, norm, _ = run.optimizer.step()
        assert stepped != torch.equal(before, run.stage.weight)
        seen.append((stepped, run.optimizer.get_loss_scale().item(), norm))
    return seen


@pytest.mark.lane
def test_an_overflow_in_one_sub_model_skips_the_step_in_all(tmp_path):
    first, second = run_ranks(_overflow, 2, configs.write(tmp_path, "a:1 b:1"), timeout=100)
    gradients, _ = one_process("a:1 b:1,<a", False)
    norm = pytest.approx(torch.cat(list(gradients.values())).norm().item(), rel=1e-2)
    assert first == second == [(False, 32, None), (False, 16, None), (True, 16, norm)]


def _fixed_weights_and_disagreements(path):
    from mindspeed_ext.errors import ConfigError

    with pytest.raises(ConfigError, match="need the same clip_grad"):
        Run(path, clip_grad=1.0 + dist.get_rank())
    run = Run(path, fixed="b")
    run.forward_backward()
    return run.optimizer.step()[1]


def test_disagreements_are_refused_and_gradients_pass_through_fixed_weights(tmp_path):
    found = run_ranks(_fixed_weights_and_disagreements, 2, configs.write(tmp_path, "a:1 b:1"))
    gradients, _ = one_process("a:1 b:1,<a", False)
    assert found == pytest.approx([gradients["a", 0].norm().item()] * 2)


def _run_ahead(path):
    """The backbone stays in its first microbatch until the encoder has begun its last."""
    from mindspeed_ext.errors import ConfigError

    meeting, run = dist.new_group([0, 1]), Run(path)
    calls = iter(range(8))
    awaited = {0: 7, 1: 0}.get(dist.get_rank())
    run.stage.register_forward_pre_hook(
        lambda *_: dist.barrier(meeting) if next(calls) == awaited else None
    )
    run.forward_backward(microbatches=8)
    assert next(calls, None) is None
    with pytest.raises(ConfigError, match="need the same calculate_per_token_loss"):
        Run(path, per_token=dist.get_rank() == 2).forward_backward()  # the frozen rank too


def test_a_frozen_encoder_runs_ahead(tmp_path):
    run_ranks(_run_ahead, 3, configs.write(tmp_path, "a:1,frozen b:1 c:1"), timeout=100)


def _save_and_load(path, root):
    from megatron.core import dist_checkpointing, parallel_state

    from mindspeed_ext import dist_train

    run = Run(path)
    replica = parallel_state.get_data_parallel_rank()

    def sharded(tensor):
        return {
            "w": dist_checkpointing.ShardedTensor.from_rank_offsets("w", tensor, replica_id=replica)
        }

    with dist_train.saving(root, 5) as folder:
        dist_checkpointing.save(sharded(run.stage.weight.detach()), str(folder))
    with dist_train.loading(root) as folder:
        loaded = dist_checkpointing.load(sharded(torch.zeros(WIDTH, WIDTH)), str(folder))
    return loaded["w"], dist.get_rank(), str(folder.relative_to(root))


def test_checkpoints_without_the_training_loop(tmp_path):
    found = run_ranks(_save_and_load, 3, configs.write(tmp_path, "a:1 b:2"), tmp_path, timeout=100)
    for rank, (name, (tensor, *rest)) in enumerate(zip("abb", found, strict=True)):
        assert torch.equal(tensor, weight(name, 0))
        assert rest == [rank, f"{name}/iter_0000005"]


def _lose_a_rank(path):
    """Rank 0 reports before it dies, so that the failure seen is the survivor's own."""
    run = Run(path)
    run.forward_backward()
    if dist.get_rank() == 0:
        from mindspeed_ext import local_ranks

        local_ranks._send("result", None)
        os.kill(os.getpid(), signal.SIGKILL)
    run.forward_backward()


def test_the_survivor_of_a_killed_rank_raises(tmp_path):
    with pytest.raises(RankError, match=r"(?s)rank 1: .*RuntimeError.*(closed|reset)"):
        run_ranks(_lose_a_rank, 2, configs.write(tmp_path, "a:1 b:1"), timeout=100)
