"""Run the same code on stock layers and on the fused path, inside a real rank."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from mindspeed_ext import ops, settings
from mindspeed_ext.parity import Job
from tests.ranks import run_ranks

MOE = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 16}
SEQ, BATCH = 16, 2


def in_rank(fn, *args, ranks=1):
    """Call `fn(*args)` where Megatron is patched and initialised; tensor parallel over `ranks`."""
    return run_ranks(_initialised, ranks, fn, args, ranks)[0]


def _initialised(fn, args, ranks):
    import mindspeed_ext.megatron_adaptor  # noqa: F401, I001
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(ranks)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    return fn(*args)


def has_option(name):
    from megatron.core.transformer import TransformerConfig

    return name in TransformerConfig.__dataclass_fields__


def build(gpt=None, **fields):
    from mindspeed_ext.parity import model

    fields = {"num_layers": 2, "gradient_accumulation_fusion": False, **fields}
    job = Job(model=fields, gpt=gpt or {})
    config = model.transformer_config(job)
    return model.build_chunks(job, config)[0].to(config.params_dtype)


@contextmanager
def counting_ops():
    calls = Counter()

    def counted(name, op):
        def call(*args, **kwargs):
            calls[name] += 1
            return op(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ops.__all__:
            patch.setattr(ops, name, counted(name, getattr(ops, name)))
        yield calls


def text(batch=BATCH, seq=SEQ):
    tokens = torch.randint(96, (batch, seq + 1), generator=torch.Generator().manual_seed(0))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def losses(gpt, mask=None, batch=None, **options):
    tokens, labels = batch or text()
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    return gpt(tokens, positions, mask, labels=labels, **options)


def outcome(module, run, level=1, **flags):
    """The output of `run()` and every gradient, by name; and how often each operator ran."""
    module.zero_grad()
    with settings.override(optimization_level=level, **flags), counting_ops() as calls:
        output = run()
        output.square().sum().backward()
    grads = {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}
    return {"output": output.detach(), **grads}, calls


def assert_same(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        error = (actual[name].double() - value.double()).norm()
        assert error <= tolerance * value.double().norm() + 1e-9, name


def compare_levels(module, run, tolerance=1e-5):
    """Check the fused path against stock. Returns how often each operator ran."""
    stock, stock_calls = outcome(module, run, level=0)
    fused, calls = outcome(module, run)
    assert not stock_calls
    assert_same(fused, stock, tolerance)
    return calls
