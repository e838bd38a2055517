"""What we add to FSDP's checkpoints. Each format keeps its fixture, which is never rewritten."""

import json
from pathlib import Path

import pytest
import torch

from mindspeed_ext.errors import ConfigError
from tests.patches.sharded_optimizer import runs
from tests.patches.sharded_optimizer.test_zero import ZERO, needs_fsdp
from tests.ranks import run_ranks

#: The entry's tensors, by their keys in the checkpoint.
FIXTURE = Path(__file__).with_name("fixtures") / "loss_scale_format_1.json"


def load_each(folder):
    import torch.distributed.checkpoint as dcp

    from mindspeed_ext.patches.sharded_optimizer import loss_scale

    scaler = runs.trainer(runs.job(flags=ZERO, layout=runs.FP16)).optimizer.grad_scaler

    def load(name, values):
        dcp.save({k: torch.tensor(v) for k, v in values.items()}, checkpoint_id=folder / name)
        state = {"optimizer": loss_scale.entry(scaler)}
        dcp.load_state_dict(state, dcp.FileSystemReader(folder / name))
        loss_scale.restore(scaler, state["optimizer"])
        return scaler.state_dict()

    assert load("none", {"optimizer.state": 0})["scale"] == 1024
    with pytest.raises(ConfigError, match="loss scale has format 2"):
        load("newer", {"optimizer.0.loss_scale_format_2.other": 0})
    with pytest.raises(ConfigError, match="no optimizer state"):
        load("weights", {"model.weight": 0})
    return load("first", json.loads(FIXTURE.read_text()))


@needs_fsdp
@pytest.mark.lane
def test_format_1_still_opens_and_a_newer_one_is_refused(tmp_path):
    expected = {"scale": 64, "growth_tracker": 7, "hysteresis_tracker": 1}
    assert run_ranks(load_each, 2, tmp_path) == [expected] * 2
