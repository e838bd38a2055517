"""Time `mindspeed-ext plan`, interpreter start included, up to its largest world."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = """
    --tensor-model-parallel-size 4 --pipeline-model-parallel-size 8 --context-parallel-size 2
    --expert-model-parallel-size 8 --num-experts 64 --seq-length 8192 --micro-batch-size 1
    --hidden-size 4096 --hccl-group-buffer-adaptive
"""
CONFIG = Path(__file__).parents[1] / "configs" / "hccl-moe.yaml"


def seconds(*flags: str) -> float:
    """CPU time of the whole process."""
    command = [sys.executable, "-m", "mindspeed_ext", "plan", "--hccl-config", str(CONFIG)]
    before = os.times()
    subprocess.run([*command, *JOB.split(), *flags], stdout=subprocess.DEVNULL, check=True)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, choices=range(1, 51), default=3, metavar="N")
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        formats = {"table": [], "--json": ["--json"], "--html": ["--html", f"{folder}/plan.html"]}
        print(f"{'ranks':>8}" + "".join(f"{name:>9}" for name in formats))
        for ranks in (1024, 16384, 65536, 262144):
            best = (
                min(seconds(f"--world-size={ranks}", *flags) for _ in range(repeats))
                for flags in formats.values()
            )
            print(f"{ranks:>8}" + "".join(f"{spent:>7.2f} s" for spent in best), flush=True)


if __name__ == "__main__":
    main()
