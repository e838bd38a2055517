"""What cannot be restored stops every rank, by name."""

import contextlib
import functools
import os
import shutil

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import tracker
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release
from tests.checkpoints.loop import pretrain, wrap
from tests.ranks import RankError
from tests.training.launch import needs_script

pytestmark = needs_script

JOB = "--num-layers 1 --train-iters 1 --save-interval 1"
FIRST = "iter_0000001"


def _cut(path):
    os.truncate(path, path.stat().st_size - 1)


def _cases(root):
    """Ways to spoil a checkpoint, and what the error must say."""
    folder = root / FIRST
    data = max([*folder.glob("*.distcp"), *folder.glob("mp_rank_00_001/model*")])
    trackers = list(root.glob("latest_*"))

    def lose_trackers():
        for path in trackers:
            path.unlink()

    def empty_tracker():
        lose_trackers()
        (root / tracker.NAME).touch()

    def one_level_up():
        lose_trackers()
        shutil.copytree(folder, root, dirs_exist_ok=True)

    moments = [
        (path.unlink, f"{path} is missing") for path in folder.glob("mp_rank_00_001/distrib*")
    ]
    return [
        *moments,
        (lambda: _cut(data), f"{data} is truncated"),
        (data.unlink, f"{data} is missing"),
        (lambda: shutil.rmtree(folder), f"{folder} is missing"),
        (empty_tracker, f"{root / tracker.NAME} should hold an iteration number"),
        (lose_trackers, f"holds {folder} but no {tracker.NAME}"),
        (one_level_up, "one iteration's folder"),
    ]


@contextlib.contextmanager
def _one_more_weight(chunks):
    """On the last pipeline stage only."""
    from megatron.training.checkpointing import unwrap_model

    (model,) = unwrap_model(chunks)
    if model.post_process:
        model.extra = torch.nn.Parameter(torch.ones(3))
    yield
    model.extra = None


def _load_spoiled(root):
    def on_first_rank(action):
        dist.barrier()
        if dist.get_rank() == 0:
            action()
        dist.barrier()

    def restore():
        shutil.rmtree(root)
        shutil.copytree(root.with_name("copy"), root)

    def load(original, *args, **kwargs):
        def refused(message):
            with pytest.raises(ConfigError, match=message):
                original(*args, **kwargs)
            settings.get().consumed_train_samples = 0  # which Megatron's next load asserts

        for spoil, message in _cases(root):
            on_first_rank(spoil)
            refused(message)
            on_first_rank(restore)
        with _one_more_weight(args[0]):
            refused(r"lacks 1 of .*extra")
        return original(*args, **kwargs)

    wrap("megatron.training.checkpointing.load_checkpoint", load)


@pytest.mark.parametrize("form", ["torch_dist", pytest.param("torch", marks=pytest.mark.slow)])
def test_damage_is_refused_by_name_on_every_rank(tmp_path, corpus, form):
    root, flags = tmp_path / "saved", f"{JOB} --ckpt-format {form} --pipeline-model-parallel-size 2"
    flags += " --num-layers 2 --use-distributed-optimizer"
    pretrain(tmp_path, corpus, f"{flags} --save {root}", 2)
    shutil.copytree(root, tmp_path / "copy")
    flags += f" --load {root} --train-iters 2 --override-opt_param-scheduler"
    rest = pretrain(tmp_path, corpus, flags, 2, functools.partial(_load_spoiled, root))
    assert list(rest[1].losses) == [2]


@pytest.mark.slow
def test_a_job_that_differs_in_what_cannot_carry_over_is_refused(tmp_path, corpus):
    flags = f"{JOB} --dataloader-type cyclic --load {tmp_path}/saved"
    pretrain(tmp_path, corpus, f"{flags} --qk-layernorm --save {tmp_path}/saved")
    for change, world_size, message in [
        ("", 1, "the model lacks 4 of the checkpoint's weights, .*k_layernorm"),
        ("--qk-layernorm", 2, "DP was 1 and is 2, and the order of --dataloader-type cyclic"),
        ("--qk-layernorm --use-distributed-optimizer", 1, "without --use-distributed-optimizer"),
        (f"--finetune --load {tmp_path}/typo", 1, "--finetune needs a checkpoint"),
    ]:
        with pytest.raises(RankError, match=f"ConfigError: .*{message}"):
            pretrain(tmp_path, corpus, f"{flags} {change}", world_size)


@pytest.mark.skipif(not release.at_least("0.21"), reason="earlier releases have their own writer")
def test_async_save_is_refused_before_the_job_starts(tmp_path, corpus):
    with pytest.raises(RankError, match=r"ConfigError: --async-save .* nvidia-resiliency-ext"):
        pretrain(tmp_path, corpus, f"{JOB} --save {tmp_path} --async-save")
