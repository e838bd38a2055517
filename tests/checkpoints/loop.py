"""Run Megatron's own `pretrain` on forked ranks, and bring back the state that it ends in."""

import gc
import os
from dataclasses import dataclass, field

import torch

from tests.ranks import run_ranks
from tests.training.launch import arguments, run_script

#: The vocabulary pads to 512 at TP 1, 2 and 4.
DEFAULTS = "--vocab-size 500 --adam-eps 1e-4 --lr 1e-3 --eval-iters 0"
NO_DROPOUT = "--attention-dropout 0 --hidden-dropout 0"
_TRAINING = "megatron.training.training"


@dataclass
class Outcome:
    """What one rank did, and holds at the end."""

    #: Unrounded, by iteration, counted from 1; empty before the last pipeline stage.
    losses: dict = field(default_factory=dict)
    #: `parity.job.Piece`s.
    weights: list = field(default_factory=list)
    #: For each parameter or shard that this rank updates: Adam's state, and "param".
    optimizer: list = field(default_factory=list)
    loss_scale: float = 1.0
    rng: dict = field(default_factory=dict)
    log: str = ""


def pretrain(folder, corpus, flags="", world_size=1, setup=None):
    """Six iterations of a tiny GPT, in `folder`; one `Outcome` a rank. Later flags win.

    The initial weights do not depend on the layout. Each rank first calls `setup()`, which must
    pickle, and may call `wrap`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    argv = arguments(corpus, f"{DEFAULTS} {flags}")
    return run_ranks(observe, world_size, run_script, folder, argv, setup, timeout=200)


def wrap(target, fn):
    """Inside a rank: call `fn(original, *args, **kwargs)` in place of the dotted name `target`."""
    from mindspeed_ext.megatron_adaptor import patch_manager

    patch_manager.register_patch(target, fn, mode="wrap", reason="A test watches it.", order=99)
    patch_manager.apply_patches()


def observe(run, folder, argv, setup=None):
    """Inside a rank: the `Outcome` of `run(folder, argv)`, which logs to rank<N>.log."""
    from megatron.training.checkpointing import unwrap_model

    from mindspeed_ext.parity import model

    gc.freeze()  # Megatron collects garbage as it saves, and would walk all that was imported
    outcome, held = Outcome(), {"iteration": 0}
    has_keys = "--zero-stage 2" not in " ".join(argv)  # FSDP has no `sharded_state_dict`

    def load(original, *args, **kwargs):
        result = original(*args, **kwargs)
        held["iteration"], held["loaded"] = result[0], result[0] > 0
        return result

    def build(original, *args, **kwargs):
        result = original(*args, **kwargs)
        held["chunks"], held["optimizer"] = unwrap_model(result[0]), result[1]
        if has_keys and not held.get("loaded") and "--finetune" not in argv and result[1]:
            model.set_initial_weights(held["chunks"])
            result[1].reload_model_params()
        return result

    def step(original, *args, **kwargs):
        result = original(*args, **kwargs)
        held["iteration"] += 1
        if "lm loss" in result[0]:
            outcome.losses[held["iteration"]] = float(result[0]["lm loss"])
        return result

    wrap("megatron.training.checkpointing.load_checkpoint", load)
    wrap(f"{_TRAINING}.setup_model_and_optimizer", build)
    wrap(f"{_TRAINING}.train_step", step)
    if setup:
        setup()
    run(folder, argv)
    if has_keys and held["optimizer"] is not None:
        outcome.weights = model.weights(held["chunks"])
        record_state(outcome, held["optimizer"])
    outcome.log = (folder / f"rank{os.environ['RANK']}.log").read_text()
    return outcome


def record_state(outcome, optimizer):
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    for inner in (part.optimizer for part in parts if getattr(part, "optimizer", None)):
        for parameter in (p for group in inner.param_groups for p in group["params"]):
            state = {"param": parameter, **inner.state.get(parameter, {})}
            outcome.optimizer.append(
                {name: torch.as_tensor(value).detach().clone() for name, value in state.items()}
            )
    outcome.loss_scale = float(optimizer.get_loss_scale())
    outcome.rng = {"default": torch.cuda.get_rng_state(), **get_cuda_rng_tracker().get_states()}


def assert_identical(actual, expected):
    """Two runs on one layout ended alike, bit for bit. `actual` may have started later."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.losses.items() <= theirs.losses.items()
        assert max(ours.losses, default=0) == max(theirs.losses, default=0)
        torch.testing.assert_close(_tensors(ours), _tensors(theirs), rtol=0, atol=0)


def _tensors(outcome):
    weights = {f"{piece.key}{piece.index}": piece.data for piece in outcome.weights}
    return {**vars(outcome), "weights": weights, "log": 0, "losses": 0}


def assert_close(actual, expected, tolerance=1e-5):
    """Two runs on any layouts agree in loss and final weights. `actual` may have started later."""
    from mindspeed_ext.parity.compare import compare
    from mindspeed_ext.parity.job import Step

    ours, theirs = (
        {number: loss for rank in run for number, loss in rank.losses.items()}
        for run in (actual, expected)
    )
    assert max(ours) == max(theirs)
    pieces = [piece for rank in expected for piece in rank.weights]
    oracle = Step({number: theirs[number] for number in ours}, pieces, 1.0, pieces)
    ranks = [[Step(rank.losses, rank.weights, 1.0, rank.weights)] for rank in actual]
    failures = compare([oracle], ranks).failures(tolerance)
    assert failures == [], failures
