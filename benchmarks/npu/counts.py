"""Count a training step on the emulated NPU, beside MindSpeed's. These are counts, not times.

    .venv-0.12.1/bin/python -m benchmarks.npu.counts MEGATRON_LM [--mindspeed CHECKOUT] [JOB ...]

MEGATRON_LM is a checkout of core_v0.12.1, whose unedited `pretrain_gpt.py` both sides run from the
same weights. The counts are those of rank 0's third step. With `--keep`, each run's log and its
counts by source line stay in that folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.training import launch

ROOT = Path(__file__).parents[2]
COMMON = """
    --num-layers 4 --hidden-size 256 --kv-channels 32 --group-query-attention --num-query-groups 2
    --qk-layernorm --swiglu --ffn-hidden-size 768 --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --untie-embeddings-and-output-weights --bf16
    --use-distributed-optimizer --clip-grad 1 --attention-dropout 0 --hidden-dropout 0
    --transformer-impl local --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu
    --use-fused-rotary-pos-emb --no-masked-softmax-fusion --num-attention-heads 8
    --seq-length 512 --max-position-embeddings 4096 --micro-batch-size 1 --global-batch-size 2
    --mock-data --tokenizer-type NullTokenizer --vocab-size 9471 --split 1,0,0 --num-workers 0
    --lr 1e-3 --train-iters 3 --eval-iters 0 --eval-interval 100 --log-interval 1
"""
MOE = """
    --num-attention-heads 16 --global-batch-size 4 --num-experts 32 --moe-ffn-hidden-size 96
    --moe-router-topk 8 --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0.01
    --expert-model-parallel-size 2
"""
THEIR_MOE = "--moe-grouped-gemm --moe-permutation-async-comm --moe-permute-fusion"


@dataclass(frozen=True)
class Job:
    ranks: int
    flags: str
    #: The switches that make MindSpeed fastest.
    theirs: str = ""


JOBS = {
    "dense": Job(1, "--seq-length 256"),
    "moe": Job(2, MOE, THEIR_MOE),
    "ring": Job(2, "--context-parallel-size 2", "--use-fused-ring-attention-update"),
    # Nothing was tuned to those below.
    "256-experts": Job(2, f"{MOE} --num-experts 256 --moe-ffn-hidden-size 32", THEIR_MOE),
    "documents": Job(1, "--seq-length 2048 --reset-attention-mask --reset-position-ids"),
    "pipeline": Job(2, "--pipeline-model-parallel-size 2 --global-batch-size 4"),
    "micro-batch-4": Job(1, "--micro-batch-size 4 --global-batch-size 8"),
}
LAUNCHERS = {"ours": "mindspeed_ext.run", "MindSpeed": "benchmarks.npu.with_mindspeed"}
COLUMNS = {
    "Launches": ("launches", 1),
    "Synchronisations": ("synchronisations", 1),
    "Peak MiB": ("peak bytes", 2**20),
    "HCCL MiB": ("HCCL bytes", 2**20),
}


def train(command: list[str], log: Path, paths: list[Path]) -> list[float]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    with log.open("w") as output:
        run = subprocess.run(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
    if run.returncode:
        sys.exit(f"{log.read_text()[-4000:]}\n{log.stem} failed")
    return launch.losses(log.read_text())


def count(name: str, side: str, folder: Path, options: argparse.Namespace) -> str:
    """A row of the table. Ours goes first, and writes the weights that both start from."""
    job, counts, weights = JOBS[name], folder / f"{name}-{side}", folder / f"{name}-weights"
    emulator = [sys.executable, "-m", "tests.npu_emulator", f"--nproc-per-node={job.ranks}"]
    script = ["-m", LAUNCHERS[side], str(options.megatron / "pretrain_gpt.py")]
    flags = f"{COMMON} {job.flags} {job.theirs if side == 'MindSpeed' else ''}".split()
    paths = [ROOT, options.megatron, *filter(None, [options.mindspeed])]
    if options.mindspeed:
        if not weights.exists():
            untrained = ["--lr=0", "--train-iters=1", "--no-save-optim", "--save-interval=1"]
            saving = [*emulator, *script, *flags, *untrained, f"--save={weights}"]
            train(saving, weights.with_suffix(".log"), paths)
        flags += [f"--load={weights}", "--finetune", "--ckpt-format=torch_dist"]
    command = [*emulator, f"--counts={counts}", *script, *flags]
    losses = train(command, counts.with_suffix(".log"), paths)
    report = json.loads((counts / "rank0.json").read_text())
    cells = [
        f"{report['totals'].get(kind, 0) / unit:,.{int(unit > 1)}f}"
        for kind, unit in COLUMNS.values()
    ]
    slow = max(report["slow sizes"].values(), default=0)
    return f"| {name} | {side} | {' | '.join(cells)} | {slow:,} | {losses[-1]:.4f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megatron", type=lambda path: Path(path).resolve())
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--mindspeed", type=lambda path: Path(path).resolve())
    parser.add_argument("--keep", type=lambda path: Path(path).resolve())
    options = parser.parse_intermixed_args()
    print(f"| Job | | {' | '.join(COLUMNS)} | Largest input of a slow operator | Last loss |")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in options.jobs or JOBS:
            for side in LAUNCHERS if options.mindspeed else ["ours"]:
                print(count(name, side, folder, options), flush=True)


if __name__ == "__main__":
    main()
