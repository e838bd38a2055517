"""The model that Megatron's own loop builds has the values that its flags gave."""

import math
import re

import pytest
import torch

from mindspeed_ext.patches import release
from tests.ranks import RankError, run_ranks
from tests.training.launch import arguments, losses, needs_script, run_script, train

pytestmark = [needs_script, pytest.mark.lane]
SHORT = "--num-layers 1 --train-iters 1 --eval-iters 0"


def _built(folder, argv):
    seen = {}

    def watch(module, inputs):
        if hasattr(module, "inv_freq"):
            seen["angles"] = module.forward(2)[1].flatten()[:4]
        if hasattr(module, "linear_fc2"):
            seen["activation"] = module.activation_func(torch.tensor(-3.0)).item()
            seen.setdefault("weight", module.linear_fc2.weight.detach().clone())

    torch.nn.modules.module.register_module_forward_pre_hook(watch)
    run_script(folder, argv)
    return seen


def test_flags_that_megatron_drops_take_effect(tmp_path, corpus):
    flags = f"""{SHORT} --position-embedding-type rope --rotary-base 500000 --use-rope-scaling
        --rope-scaling-factor 32 --rotary-seq-len-interpolation-factor 2
        --openai-gelu --disable-bias-linear --init-method-xavier-uniform"""
    (seen,) = run_ranks(_built, 1, tmp_path, arguments(corpus, flags))
    assert seen["angles"][0] == 1 / 2
    assert seen["angles"][-1].item() == pytest.approx(500000 ** (-6 / 8) / 32 / 2)
    tanh = torch.nn.functional.gelu(torch.tensor(-3.0), approximate="tanh")
    assert seen["activation"] == pytest.approx(tanh.item(), rel=1e-3)
    assert seen["weight"].abs().max().item() == pytest.approx(math.sqrt(6 / (32 + 64)), rel=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--spec no_such_module layers", "--spec no_such_module layers cannot be imported"),
        ("--spec math layers", "--spec math layers cannot be imported"),
        ("--swiglu --openai-gelu", "--swiglu and --openai-gelu each choose"),
        ("--num-query-groups 2", "--num-query-groups 2 needs --group-query-attention"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(tmp_path, corpus, flags, message):
    with pytest.raises(RankError, match=re.escape(message)):
        train(tmp_path, corpus, f"{SHORT} {flags}")


@pytest.mark.skipif(release.at_least("0.13"), reason="later releases do this themselves")
def test_one_virtual_stage_is_a_plain_pipeline(tmp_path, corpus):
    flags = f"{SHORT} --num-layers 2 --pipeline-model-parallel-size 2"
    one = train(tmp_path, corpus, f"{flags} --num-layers-per-virtual-pipeline-stage 1", 2)
    assert losses(one) == losses(train(tmp_path, corpus, flags, 2)) != []


def test_validation_may_come_while_fp16_still_overflows(tmp_path, corpus):
    flags = """--num-layers 1 --fp16 --use-distributed-optimizer --overlap-grad-reduce
        --overlap-param-gather --eval-interval 1 --hysteresis 1 --initial-loss-scale 2097152
        --train-iters 8 --lr-decay-style constant"""
    log = train(tmp_path, corpus, flags, 2)
    valid = [float(x) for x in re.findall(r"validation loss at .*? value: (\S+)", log)]
    assert re.search(r"iteration +1/.* skipped iterations: +1", log)
    assert losses(log) and valid[-1] < valid[0] - 0.1


def _validate_uneven(folder, argv):
    """Of four microbatches, one has a token with a loss of 6, and one three with 2 each."""
    from megatron.training import get_args, training

    sums = iter([[6.0, 1.0], [0.0, 0.0], [6.0, 3.0], [0.0, 0.0]])
    stock, found = training.evaluate, []

    def forward(*args):
        return torch.zeros(1), lambda loss: (loss, {"lm loss": torch.tensor(next(sums))})

    def evaluate(_, *args, **kwargs):
        get_args().sft = True
        found.append(stock(forward, *args, **kwargs))
        return found[0]

    training.evaluate = evaluate
    run_script(folder, argv)
    return float(found[0][0]["lm loss"])


@pytest.mark.skipif(not release.at_least("0.16"), reason="this release has no --sft")
def test_the_validation_loss_of_sft_is_a_mean_over_tokens(tmp_path, corpus):
    argv = arguments(corpus, f"{SHORT} --eval-iters 1")
    assert run_ranks(_validate_uneven, 1, tmp_path, argv) == [3]
