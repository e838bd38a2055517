"""Run an entry script through Megatron's own training loop, and read its log."""

import multiprocessing
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from mindspeed_ext.local_ranks import loopback_environment, torchrun
from mindspeed_ext.patches import release
from tests.ranks import run_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrain_gpt.py"
CHECKOUT = os.environ.get("MEGATRON_LM")
#: The checkout's unedited script if there is one, otherwise ours.
SCRIPT = Path(CHECKOUT, "pretrain_gpt.py") if CHECKOUT else EXAMPLE

needs_script = pytest.mark.skipif(
    not CHECKOUT and not release.at_least("0.19"),
    reason="needs megatron-core 0.19, or MEGATRON_LM naming a checkout",
)

# Nothing here turns off Transformer Engine or a fusion: this is how scripts for NVIDIA look.
BASE = """
    --num-layers 4 --hidden-size 32 --ffn-hidden-size 64 --num-attention-heads 4
    --seq-length 32 --max-position-embeddings 32 --micro-batch-size 2 --global-batch-size 8
    --train-iters 6 --lr 1e-2 --tokenizer-type NullTokenizer --vocab-size 257 --split 90,10,0
    --eval-iters 1 --eval-interval 100 --log-interval 1 --num-workers 0
"""
LLAMA = """
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights
"""


def arguments(corpus, flags):
    return [*BASE.split(), "--data-path", str(corpus), *flags.split()]


def losses(log):
    return [float(x) for x in re.findall(r"iteration +\d+/.* lm loss: (\S+)", log)]


def run_script(folder, argv):
    os.chdir(folder)
    with open(f"rank{os.environ['RANK']}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        sys.stdout = log
        sys.argv = ["run", str(SCRIPT), *argv]
        multiprocessing.set_start_method("fork", force=True)  # workers start faster so
        try:
            runpy.run_module("mindspeed_ext.run", run_name="__main__", alter_sys=True)
        except SystemExit as stop:
            if stop.code:
                raise
        finally:
            sys.stdout = sys.__stdout__


def train(folder, corpus, flags, world_size=1):
    """Run the script on forked ranks, in `folder`; return the ranks' output."""
    folder.mkdir(exist_ok=True)
    run_ranks(run_script, world_size, folder, arguments(corpus, flags), timeout=120)
    return "".join((folder / f"rank{rank}.log").read_text() for rank in range(world_size))


def under_torchrun(folder, world_size, *command):
    """As a user would start it, in new interpreters."""
    return subprocess.run(
        [*torchrun(world_size), *map(str, command)],
        cwd=folder,
        env={**os.environ, **loopback_environment()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=400,
    )
