"""Megatron's attention module under context parallelism: dropout, and what is refused."""

import pytest
import torch

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity import Job
from tests.context_parallel.cases import held
from tests.ranks import run_ranks

pytestmark = pytest.mark.lane

SIZE, RATE = 64, 0.25


def _start(**degrees):
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(**degrees)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    return parallel_state.get_context_parallel_rank()


def _module(kind="p2p", **fields):
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnMaskType

    from mindspeed_ext.parity.model import transformer_config

    config = transformer_config(Job(layout={"context_parallel_size": 2} | fields))
    return DotProductAttention(config, 1, AttnMaskType.no_mask, "self", cp_comm_type=kind)


def _dropout():
    """With equal scores and identity values, the output is the dropout mask, scaled."""
    from megatron.core import tensor_parallel

    rows = held([SIZE], _start(context_parallel_size=2, tensor_model_parallel_size=2), 2)
    eye = torch.eye(SIZE)[rows, None, None].repeat(1, 1, 2, 1)
    results = {}
    for kind in ("p2p", "a2a"):
        module = _module(kind, attention_dropout=RATE, tensor_model_parallel_size=2)

        def attend(values, module=module):
            return module(torch.zeros_like(eye), torch.zeros_like(eye), values, None)

        runs = results[kind] = []
        for call in (attend, lambda values: tensor_parallel.checkpoint(attend, False, values)):
            tensor_parallel.model_parallel_cuda_manual_seed(1)
            for _ in range(2):
                out = call(values := eye.clone().requires_grad_())
                out.backward(eye.flatten(2))
                runs.append(torch.stack([out.detach().view_as(eye), values.grad])[:, :, 0])
        assert torch.equal(attend(eye, module.eval()), torch.full_like(out, 1 / SIZE))
    return rows, results, tensor_parallel.get_cuda_rng_tracker().get_states()


def test_dropout_is_independent_everywhere_and_recomputation_repeats_it():
    ranks = run_ranks(_dropout, 4)
    for kind in ("p2p", "a2a"):
        # call, output or gradient, TP rank, token, head, token
        whole = torch.zeros(4, 2, 2, SIZE, 2, SIZE)
        for rank, (rows, results, _) in enumerate(ranks):
            whole[:, :, rank % 2, rows] = torch.stack(results[kind])
        assert torch.equal(whole[:2], whole[2:])
        probs, grads = whole[:2].movedim(4, 3).unbind(1)
        torch.testing.assert_close(grads, probs.mT)
        kept = (probs > 0).float()
        torch.testing.assert_close(probs, kept / SIZE / (1 - RATE))
        assert 1 - kept.mean() == pytest.approx(RATE, abs=0.01)
        # One row for each call, TP rank, head and pair of CP ranks: 32 rows of 1,024 draws.
        order = torch.cat([ranks[0][0], ranks[2][0]])
        blocks = kept[..., order, :][..., order].view(8, 2, SIZE // 2, 2, SIZE // 2)
        alike = torch.corrcoef(blocks.transpose(2, 3).reshape(32, -1)) - torch.eye(32)
        assert alike.abs().max() < 0.15
    torch.testing.assert_close(ranks[0][2], ranks[2][2], rtol=0, atol=0)


def _hidden_noise():
    """What is left of ones: in the embedding, after a layer's branch, and before the router."""
    from megatron.core import tensor_parallel

    from mindspeed_ext.parity import model

    _start(context_parallel_size=2, tensor_model_parallel_size=2)
    fields = {"hidden_dropout": RATE, "num_moe_experts": 2, "moe_input_jitter_eps": 0.1}
    job = Job(model=fields, layout={"context_parallel_size": 2, "tensor_model_parallel_size": 2})
    (chunk,) = model.build_chunks(job, model.transformer_config(job))
    layer, ones = chunk.decoder.layers[0], torch.ones(4096, requires_grad=True)

    def draw(x):
        add = layer.mlp_bda(True, False)
        jittered = layer.mlp.router.apply_input_jitter(x)
        return torch.stack(
            [chunk.embedding.embedding_dropout(x), add((x, None), 0 * x, RATE), jittered]
        )

    noise = tensor_parallel.checkpoint(draw, False, ones)
    noise.sum().backward()
    torch.testing.assert_close(ones.grad, noise.sum(0))  # recomputation drew the same
    return noise.detach(), torch.cuda.get_rng_state()


def test_hidden_dropout_differs_between_the_parts_of_a_sequence_and_not_between_tp_ranks():
    noise, rng_states = zip(*run_ranks(_hidden_noise, 4), strict=True)
    assert torch.equal(noise[0], noise[1]) and torch.equal(noise[2], noise[3])
    alike = torch.corrcoef(torch.cat([noise[0], noise[2]])) - torch.eye(6)
    assert alike.abs().max() < 0.06
    assert (noise[0][:2] == 0).float().mean() == pytest.approx(RATE, abs=0.02)
    assert torch.equal(rng_states[0], rng_states[2])


def _refusals():
    from megatron.core.transformer.enums import AttnBackend

    from mindspeed_ext.patches import release

    _start(context_parallel_size=2)
    builds = {
        "num_attention_heads 3 is not divisible by TP 1 x Ulysses degree 2": {
            "kind": "a2a",
            "num_attention_heads": 3,
            "num_query_groups": 3,
        },
        "context_parallel_size 4, but .* groups of 2": {"context_parallel_size": 4},
        "--attention-backend unfused": {"attention_backend": AttnBackend.unfused},
        "hybrid": {"kind": "a2a+p2p"},
        "'ring' must be one of": {"kind": "ring"},
    }
    if release.at_least("0.16"):
        builds["--softmax-type learnable"] = {"softmax_type": "learnable"}
    for message, fields in builds.items():
        with pytest.raises(ConfigError, match=message):
            _module(**fields)
    x = torch.zeros(4, 1, 4, 8)
    with pytest.raises(ConfigError, match="does not support an attention bias"):
        _module()(x, x, x, None, attention_bias=x)
    # A part whose config does not share its sequence, such as a vision tower, stays on its own.
    mine = x + torch.distributed.get_rank()
    assert torch.equal(_module(context_parallel_size=1)(x, x, mine, None), mine.flatten(2))


def test_what_cannot_work_is_refused_by_name():
    run_ranks(_refusals, 2)
