"""`torchrun under_torchrun.py FOLDER ARGS`: rank 0 is killed in the first launch's fourth step."""

import mindspeed_ext.megatron_adaptor  # noqa: F401

# isort: split
import os
import sys
from pathlib import Path

import torch

from tests.checkpoints.loop import observe
from tests.high_availability.deaths import Death
from tests.training.launch import run_script

if __name__ == "__main__":
    folder, first = Path(sys.argv[1]), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    outcome = observe(run_script, folder, sys.argv[2:], Death(0, 4).plant if first else None)
    torch.save(outcome, folder / f"outcome{os.environ['RANK']}.pt")
