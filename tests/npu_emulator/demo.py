"""Train the demo's MoE on two emulated NPUs, save, resume, and go on from there on one CPU."""

import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from mindspeed_ext.demo import corpus, megatron_loop
from mindspeed_ext.local_ranks import loopback_environment, torchrun
from tests.npu_emulator import host

SCRIPT = Path(megatron_loop.__file__).with_name("pretrain_gpt.py")
EMULATOR = [sys.executable, "-m", "tests.npu_emulator", "--nproc-per-node=2"]


def _train(title, command):
    print(title, flush=True)
    env = os.environ | loopback_environment() | {"MINDSPEED_EXT_DEVICE": "cpu"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    log, losses = [], []
    with subprocess.Popen(list(map(str, command)), cwd=host.ROOT, env=env, **output) as process:
        for line in process.stdout:
            log.append(line)
            if found := re.search(r"iteration +(\d+)/.* lm loss: (\S+)", line):
                losses.append(float(found[2]))
                print(f"  step {found[1]:>2}  loss {losses[-1]:.4f}", flush=True)
    if process.returncode:
        sys.exit("".join(log[-80:]))
    return losses


def run(folder, steps=10):
    """The losses of each of the three runs."""
    with warnings.catch_warnings(action="ignore"):
        corpus.write_indexed(corpus.read(None), folder / "text")

    def flags(ranks):
        where = f"--save={folder / 'run'}", f"--load={folder / 'run'}", f"--save-interval={steps}"
        length = f"--exit-interval={steps}", "--global-batch-size=16"
        return [*megatron_loop.flags(folder / "text", 3 * steps, ranks), *where, *length]

    return (
        _train("Training on two emulated NPUs", [*EMULATOR, SCRIPT, *flags(2)]),
        _train("Resuming from their checkpoint", [*EMULATOR, SCRIPT, *flags(2)]),
        _train("Resuming from that one, on one CPU", [*torchrun(1), SCRIPT, *flags(1)]),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch))
