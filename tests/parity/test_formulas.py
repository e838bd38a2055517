"""Level 0 in one process, which is the oracle of every layout, against plain formulas."""

import pytest
import torch

from mindspeed_ext.patches import release
from tests.parity import options
from tests.parity.formulas import Formulas
from tests.ranks import run_ranks


def errors(job):
    """By parameter or buffer, the relative error of its gradient or its update."""
    from mindspeed_ext.parity import batch, model
    from mindspeed_ext.parity.trainer import Trainer

    trainer = Trainer(job)
    (chunk,) = trainer.chunks
    named = dict(chunk.named_parameters()) | dict(chunk.named_buffers())
    weights = {name: x.detach().double().requires_grad_() for name, x in named.items()}
    microbatches, packed = [], job.documents == "packed"
    for index in range(job.microbatches):
        counted, padding = batch.masks(job, index)
        text = trainer.sample(torch.Generator().manual_seed(index))
        starts = batch.document_starts(job, index)
        starts[:, 1:] &= bool(job.documents)
        rows = text[:, :-1], text[:, 1:], counted, ~(padding & job.padded), starts
        microbatches.append([x.reshape(1, -1) if packed else x for x in rows])
    chosen = model.DEFAULTS | job.model | {"position_embedding_type": "rope"} | job.gpt
    chosen["balances_with_bias"] = not release.at_least("0.16")
    formulas = Formulas(chosen | {"padded": job.padded, "packed": packed}, weights)
    formulas.objective(microbatches).backward()
    trainer.forward_backward(0)
    pairs = {
        name: (x.main_grad, weights[name].grad) for name, x in named.items() if x.requires_grad
    }
    for router, load in formulas.load.items():
        if (name := f"{router}.expert_bias") in named:
            pairs[name] = named[name], weights[name] + 1e-3 * (load.mean() - load).sign()
    return {name: ((a - b).norm() / (b.norm() + 1e-3)).item() for name, (a, b) in pairs.items()}


def wrong(names):
    (found,) = run_ranks(errors, 1, options.job(names, concurrent=1).oracle())
    return {name: error for name, error in found.items() if not error < 2e-5}


@pytest.mark.lane
@pytest.mark.parametrize("names", options.each_once())
def test_every_model_option_is_its_formula(names):
    assert not wrong(names)
