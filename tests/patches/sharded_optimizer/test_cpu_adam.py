"""The offloading optimizer alone, against torch's AdamW."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.sharded_optimizer.cpu_adam import CpuAdamW
from tests.ranks import run_ranks

RATES = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.2}


def offloading(params, fraction, overlap=False):
    options = {"pin_cpu_grads": True, "pin_cpu_params": True, "bias_correction": True}
    options |= {"offload_fraction": fraction, "overlap_cpu_optimizer_d2h_h2d": overlap}
    return CpuAdamW([{"params": params}], **RATES, **options)


def addresses(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=4),
    fraction=st.floats(0, 1),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    overlap=st.booleans(),
)
def follows_adamw(sizes, fraction, dtype, overlap):
    torch.manual_seed(0)
    params = [torch.randn(size).to(dtype) for size in sizes]
    references = [param.to(torch.float32, copy=True) for param in params]
    ours, theirs = offloading(params, fraction, overlap), torch.optim.AdamW(references, **RATES)
    for _ in range(3):
        for param, reference in zip(params, references, strict=True):
            param.decoupled_grad = reference.grad = torch.randn(param.shape)
        ours.step()
        theirs.step()
        saved, ours = copy.deepcopy(ours.state_dict()), offloading(params, fraction, overlap)
        ours.load_state_dict(saved)
        for tensor in (tensor for state in saved["state"].values() for tensor in state.values()):
            tensor.fill_(torch.nan)  # what was loaded must be a copy
    for param, reference in zip(params, references, strict=True):
        torch.testing.assert_close(ours.state[param]["master_param"], reference)
        assert torch.equal(param, ours.state[param]["master_param"].to(dtype))
    moved = [param for param in params if ours.is_offloaded(param)]
    assert 0 <= sum(map(len, moved)) - fraction * sum(sizes) + 1e-9 <= max(sizes) + 1e-6
    assert not addresses(params) & addresses(t for p in moved for t in ours.state[p].values())


def check_all():
    follows_adamw()
    with pytest.raises(ConfigError, match="--optimizer-offload-fraction is 2"):
        offloading([torch.ones(1)], 2)


def test_it_follows_adamw_through_saves_and_shares_no_memory():
    run_ranks(check_all, 1)


def set_weights_from_outside():
    from mindspeed_ext.parity import model
    from tests.patches.sharded_optimizer import runs

    run = runs.trainer(runs.job(ddp=runs.SHARDED, optimizer=runs.OFFLOAD))
    start = run.weights()
    run.step(0)
    assert all(map(run.optimizer.optimizer.is_offloaded, run.optimizer.get_parameters()))
    model.set_initial_weights(run.chunks)
    run.optimizer.reload_model_params()
    for group in run.optimizer.param_groups:
        group["lr"] = 0.0
    return start, run.step(1).weights


@pytest.mark.lane
def test_all_is_offloaded_by_default_and_weights_set_from_outside_reach_the_host():
    for before, after in zip(*run_ranks(set_weights_from_outside, 1)[0], strict=True):
        assert torch.equal(before.data, after.data)
