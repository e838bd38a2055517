"""Loading runs no code from a checkpoint. The planted call here would make a folder."""

import functools
import io
import os
import pickle
import shutil
from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity.job import Job
from mindspeed_ext.patches import release
from mindspeed_ext.patches.checkpoints.unpickling import restricted
from tests.checkpoints import core
from tests.checkpoints.loop import pretrain, wrap
from tests.ranks import RankError, run_ranks
from tests.training.launch import needs_script

FIXTURES = Path(__file__).with_name("fixtures")


class Planted:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)

    def __deepcopy__(self, memo):
        return self


def _saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return io.BytesIO(buffer.getvalue())


class InStorage(Planted):
    """Plain pickle keeps a storage as a nested `torch.save` file."""

    def __reduce__(self):
        nested = _saved(Planted(self.marker), _use_new_zipfile_serialization=False)
        return torch.storage._load_from_bytes, (nested.getvalue(),)


def _read_files(marker):
    with restricted():
        for options in ({}, {"weights_only": False}, {"weights_only": True}):
            npu = torch.load(FIXTURES / "npu_2.7.1.pt", **options)
            torch.testing.assert_close(npu, {"scale": torch.ones(1)})
        assert pickle.loads(pickle.dumps(torch.arange(3))).tolist() == [0, 1, 2]
        for value in (Planted(marker), InStorage(marker)):
            with pytest.raises(ConfigError, match=r"it holds posix\.mkdir"):
                pickle.loads(pickle.dumps(value))
            for zipped in (True, False):
                file = _saved(value, _use_new_zipfile_serialization=zipped)
                with pytest.raises(ConfigError, match=r"it holds posix\.mkdir"):
                    torch.load(file, weights_only=False)
        with pytest.raises(ConfigError, match=r"fractions\.Fraction.*add_safe_globals"):
            torch.load(_saved(Fraction(1, 3)))
        with torch.serialization.safe_globals([Fraction]):
            assert torch.load(_saved(Fraction(1, 3))) == Fraction(1, 3)
    assert torch.load(_saved(Fraction(1, 3)), weights_only=False) == Fraction(1, 3)


@pytest.mark.lane
def test_only_known_or_registered_classes_are_built(tmp_path):
    run_ranks(_read_files, 1, tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


def _load_planted(root):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    planted, trainer = Planted(root / "ran"), core.start(Job(model={"num_layers": 1}))

    def sharded(value):
        return {"extra": ShardedObject("extra", value, (1,), (0,))}

    core.save(trainer, root / "common", lambda state: state.update(args=Namespace(x=planted)))
    core.save(trainer, root / "object", lambda state: state.update(sharded(planted)))
    core.save(trainer, root / "index")
    (root / "index" / ".metadata").write_bytes(pickle.dumps(planted))
    shutil.rmtree(root / "ran", ignore_errors=True)  # 0.12 unpickles its own state as it saves
    for name, read in [
        ("common", dist_checkpointing.load_common_state_dict),
        ("common", functools.partial(dist_checkpointing.load, {})),
        ("object", functools.partial(dist_checkpointing.load, sharded(None))),
        ("index", functools.partial(dist_checkpointing.load, {})),
        ("index", dist_checkpointing.load_tensors_metadata),
    ]:
        with pytest.raises(ConfigError, match=r"posix\.mkdir"):
            read(str(root / name))


@pytest.mark.lane
def test_dist_checkpointing_names_the_code_in_any_part(tmp_path):
    run_ranks(_load_planted, 1, tmp_path)
    assert not (tmp_path / "ran").exists()


def _plant_in_args(marker):
    def generate(original, *args, **kwargs):
        state = original(*args, **kwargs)
        state["args"] = Namespace(**vars(state["args"]), planted=Planted(marker))
        return state

    wrap("megatron.training.checkpointing.generate_state_dict", generate)


JOB = "--num-layers 1 --train-iters 1 --save-interval 1"
_stage_2 = pytest.mark.skipif(not release.at_least("0.19"), reason="needs stage 2 on one replica")


@needs_script
@pytest.mark.parametrize(
    "form",
    [
        "--ckpt-format torch_dist",
        pytest.param("--ckpt-format torch", marks=pytest.mark.slow),
        pytest.param("--zero-stage 2", marks=[pytest.mark.slow, _stage_2]),
    ],
)
def test_the_training_loop_names_the_code_in_any_format(tmp_path, corpus, form):
    plant = functools.partial(_plant_in_args, tmp_path / "ran")
    pretrain(tmp_path, corpus, f"{JOB} {form} --save saved", 1, plant)
    shutil.rmtree(tmp_path / "ran", ignore_errors=True)
    for flags in ("", "--use-checkpoint-args"):
        with pytest.raises(RankError, match=r"ConfigError: .*posix\.mkdir"):
            pretrain(tmp_path, corpus, f"{JOB} {form} --load saved {flags}")
    assert not (tmp_path / "ran").exists()


@needs_script
@pytest.mark.slow
def test_the_distributed_optimizers_own_file_runs_no_code(tmp_path, corpus):
    job = f"{JOB} --ckpt-format torch --use-distributed-optimizer"
    pretrain(tmp_path, corpus, f"{job} --save saved")
    (path,) = tmp_path.rglob("distrib_optim.pt")
    torch.save(Planted(tmp_path / "ran"), path)
    with pytest.raises(RankError, match=r"ConfigError: .*distrib_optim.pt.*posix\.mkdir"):
        pretrain(tmp_path, corpus, f"{job} --load saved", 2)
    assert not (tmp_path / "ran").exists()
