"""Checkpoints, packing, masks, dropout, overlap and refusals, on megatron.core alone."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import tensor_parallel_2d as benchmark
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity import compare
from tests.checkpoints import core
from tests.checkpoints.loop import wrap
from tests.patches.tensor_parallel_2d.jobs import job, nd, two_d
from tests.ranks import run_ranks

ONE = {"num_layers": 1, "add_bias_linear": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def _one_step_a_layout(folder, jobs):
    steps = []
    for number, each in enumerate(jobs):
        trainer = core.load(each, folder / str(number)) if number else core.start(each)
        steps.append(trainer.step(number))
        if number + 1 < len(jobs):
            core.save(trainer, folder / str(number + 1))
    return steps


def _alone(each, steps):
    trainer = core.start(each.oracle())
    return [trainer.step(number) for number in range(steps)]


@pytest.mark.parametrize(
    "sharded",
    [pytest.param(True, marks=pytest.mark.lane), pytest.param(False, marks=pytest.mark.slow)],
)
def test_weights_and_moments_reshard_to_and_from_ordinary_tp(tmp_path, sharded):
    fields = {"model": ONE, "ddp": {"use_distributed_optimizer": sharded}}
    jobs = [job({}, 2, 4, **fields), two_d(2, 2, **fields), nd(2, 1, 1, world_size=4, **fields)]
    jobs.append(job({}, 4, **fields))
    ranks = run_ranks(_one_step_a_layout, 4, tmp_path, jobs, timeout=300)
    assert compare(run_ranks(_alone, 1, jobs[0], 4)[0], ranks).failures() == []


def _built(each):
    """Megatron's own initial values."""
    from megatron.core import parallel_state, tensor_parallel

    from mindspeed_ext.megatron_adaptor import configure
    from mindspeed_ext.parity import model
    from mindspeed_ext.patches.chunks import gpt_chunks

    parallel_state.destroy_model_parallel()
    configure(**each.flags)
    config = model.transformer_config(
        replace(each, layout=each.layout | {"gradient_accumulation_fusion": False})
    )
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size, context_parallel_size=config.context_parallel_size
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    return gpt_chunks(
        config, vocab_size=96, max_sequence_length=32, position_embedding_type="rope"
    )[0]


def _losses(gpt, cut=lambda batch: batch, mask=None, **more):
    tokens = torch.randint(96, (1, 32), generator=torch.Generator().manual_seed(0))
    mine = cut({"tokens": tokens, "attention_mask": mask})
    return gpt(mine["tokens"], None, mine["attention_mask"], labels=mine["tokens"], **more)


def _assert_like_ordinary_tp(ours, cut=lambda batch: batch, **more):
    """One seed gives both the same weights, so no more than the flags need differ."""
    found = []
    for each in (replace(ours, flags={}), ours):
        gpt = _built(each)
        (losses := _losses(gpt, cut, **more)).sum().backward()
        found.append((losses, gpt.embedding.word_embeddings.weight.grad))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def _packed_and_masked():
    from megatron.core.packed_seq_params import PackedSeqParams

    from mindspeed_ext.parity.batch import this_ranks_part
    from mindspeed_ext.patches.packing import packed_indices

    ends = torch.tensor([0, 8, 32], dtype=torch.int32)
    packing = PackedSeqParams("thd", ends, ends, max_seqlen_q=24, max_seqlen_kv=24)
    with_cp = two_d(1, 2, 4, model=ONE, layout={"context_parallel_size": 2})

    def cut_packed(batch):
        index = packed_indices(ends, 32, 2, torch.distributed.get_rank() // 2)
        return batch | {"tokens": batch["tokens"][:, index]}

    _assert_like_ordinary_tp(with_cp, cut_packed, packed_seq_params=packing)
    mask = torch.ones(1, 1, 32, 32).triu(1).bool()
    mask[..., 13:, :13] = True
    _assert_like_ordinary_tp(with_cp, this_ranks_part, mask=mask)
    _assert_like_ordinary_tp(two_d(2, 2, model=ONE), mask=mask)


def _dropout():
    """Tiles drop apart and at the right rate, and recomputation repeats the draws."""
    model = ONE | {"hidden_dropout": 0.25, "attention_dropout": 0.25}
    gradients = []
    for layout in ({}, FULL):
        gpt = _built(two_d(2, 2, model=model, layout=layout))
        _losses(gpt).sum().backward()
        gradients.append([parameter.grad for parameter in gpt.parameters()])
    torch.testing.assert_close(*gradients)
    add, ones = gpt.decoder.layers[0].mlp_bda(True, False), torch.ones(4000)
    kept = torch.empty(4, 4000)
    torch.distributed.all_gather_into_tensor(kept, add((ones, None), 0 * ones, 0.25).sign())
    both = kept @ kept.T / 4000
    torch.testing.assert_close(both, 0.75**2 + 0.75 * 0.25 * torch.eye(4), rtol=0, atol=0.04)


def _refusals():
    for each, words in (
        (two_d(2, 2, layout={"sequence_parallel": True}), "does not support --sequence-parallel"),
        (two_d(2, 2, model={"num_moe_experts": 2}), "does not support num_moe_experts"),
        (two_d(4, 1, model={"num_query_groups": 2}), "--num-query-groups 2 .* by --tp-x 4"),
        (two_d(1, 4, model={"num_query_groups": 1, "kv_channels": 3}), "values 6 .* by TP 4"),
    ):
        with pytest.raises(ConfigError, match=words):
            _built(each)
    gpt = _built(two_d(2, 2, model=ONE))
    with pytest.raises(
        ConfigError, match="length 30 is not divisible by chunks per rank 2 x --tp-y 2"
    ):
        _losses(gpt, lambda batch: batch | {"tokens": batch["tokens"][:, :30]})
    with pytest.raises(ConfigError, match="token count 3 is not divisible by its input's parts 2"):
        _built(two_d(1, 2, 4, model=ONE)).decoder.layers[0].mlp(torch.ones(3, 1, 16))


def _overlap():
    """Every hop of a ring has a product between its start and its wait."""
    from mindspeed_ext.patches.process_groups.extra import info_of
    from mindspeed_ext.tensor_parallel_2d import matmul

    events = []

    def note(name, function, *args, **kwargs):
        events.append(name)
        return function(*args, **kwargs)

    def hop(original, *args):
        return partial(note, "]", note("[", original, *args))

    wrap("mindspeed_ext.tensor_parallel_2d.transfers._start_hop", hop)
    wrap("torch.matmul", partial(note, "*"))
    comm = info_of(torch.distributed.group.WORLD, torch.distributed.new_group())
    for cut, expected in (
        (matmul.WeightGrid(comm, comm.part(1), overlap_gather=True), "[*][*][*]*" + "**"),
        (matmul.WeightGrid(comm.part(1), comm, overlap_sum=True), "*[*][*][*]" + "**"),
        (matmul.WeightGrid(comm.part(1), comm, overlap_backward_gather=True), "*" + "[*][*][*]**"),
    ):
        events.clear()
        x, weight = (torch.ones(shape, requires_grad=True) for shape in ((4, 1, 2), (3, 2)))
        matmul.linear(x, weight, cut).sum().backward()
        assert "".join(events) == expected


@pytest.mark.lane
def test_packed_and_masked_batches():
    run_ranks(_packed_and_masked, 4)


@pytest.mark.lane
def test_refusals():
    run_ranks(_refusals, 4)


def test_dropout():
    run_ranks(_dropout, 4)


def test_overlap():
    run_ranks(_overlap, 4)


def test_counted_bytes_follow_the_formulas_of_the_manual():
    model = {"num_layers": 1, "hidden_size": 64, "ffn_hidden_size": 128, "num_query_groups": 4}
    jobs = {"1D": {}, "2D": {"tp_2d": True, "tp_x": 2, "tp_y": 2}}
    x, y, qkv, ffn, keys = 2, 2, 2, 2, 0.5
    matmuls = (10 * (x - 1) + (2 * qkv + 3 + 7 * ffn) * (y - 1)) / (x * y)
    attention, norms = 6 * keys * (y - 1) / (x * y), 4 * 2 * (y - 1) / (x * y * 64)
    for sent in run_ranks(benchmark.count, 4, 4, jobs, model, timeout=300):
        assert sent == pytest.approx({"1D": 8 * 3 / 4, "2D": matmuls + attention + norms})
