"""Parity jobs for 2D TP and nd-matmul, several to a world of ranks."""

import gc

import torch.nn.functional as F

from mindspeed_ext.parity import Job, compare
from tests.ranks import run_ranks

#: GPT-2's layers, in place of the default Llama's.
GPT2 = {
    "normalization": "LayerNorm",
    "gated_linear_unit": False,
    "activation_func": F.gelu,
    "add_bias_linear": True,
}


def job(flags, tp, world_size=None, model=None, layout=None, **fields):
    return Job(
        world_size or tp,
        model={"num_layers": 2, **(model or {})},
        layout={"tensor_model_parallel_size": tp, **(layout or {})},
        flags=flags,
        **{"steps": 2, "microbatches": 2, **fields},
    )


def two_d(x, y, world_size=None, flags=None, **fields):
    return job({"tp_2d": True, "tp_x": x, "tp_y": y, **(flags or {})}, x * y, world_size, **fields)


def nd(tp, first, second, **fields):
    return job(
        {"use_nd_matmul": True, "nd1_dim1_size": first, "nd2_dim1_size": second}, tp, **fields
    )


def train_each(jobs):
    from megatron.core import parallel_state

    from mindspeed_ext.parity.trainer import train

    results = []
    for each in jobs:
        results.append(train(each))
        parallel_state.destroy_model_parallel()
        gc.collect()  # the old model holds its groups, and each of those a thread that polls
    return results


def failures(jobs, train=train_each, tolerance=1e-5):
    """By name, where jobs of one world size differ from one process."""
    (world_size,) = {each.world_size for each in jobs.values()}
    (oracles,) = run_ranks(train, 1, [each.oracle() for each in jobs.values()])
    ranks = run_ranks(train, world_size, list(jobs.values()), timeout=900)
    found = {
        name: compare(oracle, steps).failures(tolerance)
        for name, oracle, *steps in zip(jobs, oracles, *ranks, strict=True)
    }
    return {name: lines for name, lines in found.items() if lines}
