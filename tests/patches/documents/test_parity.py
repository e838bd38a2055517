"""`--reset-attention-mask` under each layout, against every document run alone."""

import pytest

from mindspeed_ext.errors import ConfigError
from tests.parity.test_layouts import FULL_RECOMPUTE, layout
from tests.patches.context_parallel.test_parity import HYBRID, SELECTIVE
from tests.patches.documents.training import job, train
from tests.patches.tensor_parallel_2d.jobs import two_d
from tests.ranks import parity_report, run_ranks

lane, slow = pytest.mark.lane, pytest.mark.slow
LEVEL_0, WINDOW = {"optimization_level": 0}, {"window_size": (3, 0)}
FOUR = {"num_layers": 4}
GRID = two_d(2, 2)


def case(name, mark, *args, **fields):
    return pytest.param(job(*args, **fields), id=name, marks=mark)


@pytest.mark.parametrize(
    "job",
    [
        case("vpp-recompute", lane, 2, layout(pp=2, vpp=2, **FULL_RECOMPUTE), FOUR, microbatches=4),
        case("ring-selective", lane, 2, layout(context_parallel_size=2, **SELECTIVE)),
        case("level-0-window", lane, 1, layout(), WINDOW, LEVEL_0),
        case("tp-pp-window", slow, 4, layout(tp=2, pp=2, sp=True), WINDOW, steps=2),
        case("pp-dp", slow, 6, layout(pp=3), {"num_layers": 3}, microbatches=4),
        case("hybrid-window", slow, 4, layout(context_parallel_size=4), WINDOW, HYBRID),
        case("2d-tp", slow, 4, GRID.layout, GRID.model, GRID.flags),
    ],
)
def test_matches_each_document_alone(job):
    assert parity_report(job, train, train).failures() == []


def _misuse():
    import torch
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    from mindspeed_ext import settings
    from mindspeed_ext.demo import captioner

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=2)
    model, tokens = captioner.gpt(config, 8, 8, True, True).eval(), torch.arange(8)[None]

    def run(batch, length=8, mask=None, reads=1):
        def step(data, model):
            for _ in range(reads):
                next(data)
            return model(tokens[:, :length], None, mask), lambda out, **_: out

        (logits,) = get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=iter([dict(batch)] * 2),
            model=model,
            num_microbatches=1,
            seq_length=8,
            micro_batch_size=1,
            forward_only=True,
            collect_non_loss_data=True,
        )
        return logits

    causal, marked = model(tokens, None, None), {"document_ends": tokens == 3}
    later = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    with settings.override(reset_attention_mask=True):
        torch.testing.assert_close(
            run(marked)[:, 4:], model(tokens[:, 4:], None, later[..., 4:, 4:])
        )
        for batch in ({}, marked):
            torch.testing.assert_close(run(batch, mask=later), causal)
        with pytest.raises(ConfigError, match="cannot tell where documents end"):
            run({"text": tokens})
        with pytest.raises(ConfigError, match="cannot tell where documents end"):
            model(tokens, None, None)
        with pytest.raises(ConfigError, match="a batch of 8 tokens, but attention got 1 x 6"):
            run(marked, length=6)
        with pytest.raises(ConfigError, match="must read exactly one batch"):
            run(marked, reads=2)


@lane
def test_a_scripts_own_mask_stands_and_unknown_documents_are_an_error():
    run_ranks(_misuse, 1)
