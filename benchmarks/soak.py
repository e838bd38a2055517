"""Train under torchrun with as many features as go together, and watch the ranks from outside."""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path

import psutil

from mindspeed_ext.local_ranks import loopback_environment, torchrun

ROOT = Path(__file__).parents[1]
COMMON = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --position-embedding-type rope
    --normalization RMSNorm --untie-embeddings-and-output-weights --tokenizer-type NullTokenizer
    --vocab-size 127 --lr 1e-3 --log-interval 1 --eval-interval 100 --eval-iters 1 --num-workers 0
    --save saved --load saved --save-interval 50 --overlap-grad-reduce --hccl-group-buffer-adaptive
    --hccl-config {configs}/hccl.yaml
"""
GPT = """
    {examples}/pretrain_gpt.py --mock-data --seq-length 64 --max-position-embeddings 64 --swiglu
    --group-query-attention --num-query-groups 2 --disable-bias-linear --micro-batch-size 2
    --global-batch-size 4 --overlap-param-gather
"""
#: Each job has four ranks. Features that are missing from one exclude some feature that it has.
JOBS = {
    "MoE with EP, ring CP, offloading, recomputation, high availability": GPT
    + """
        --num-experts 4 --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall
        --context-parallel-size 2 --use-cp-send-recv-overlap --zero-stage 1 --optimizer-cpu-offload
        --recompute-activations --enable-high-availability
    """,
    "2D TP with its overlaps, stage 1": GPT
    + """
        --tensor-model-parallel-size 4 --tp-2d --tp-x 2 --tp-y 2 --enable-overlap-ag-with-matmul
        --enable-backward-overlap-ag-with-matmul --zero-stage 1 --num-query-groups 4
    """,
    "Stage 2, Ulysses CP": GPT
    + "--zero-stage 2 --context-parallel-size 2 --context-parallel-algo ulysses_cp_algo",
    "Sub-models on shared ranks, TP, PP, stage 1": """
        {examples}/pretrain_captioner.py --dist-train --zero-stage 1 --seq-length 12
        --dist-train-config {configs}/dist-train-shared.yaml --max-position-embeddings 12
        --micro-batch-size 2 --global-batch-size 8
    """,
}


def usage(launcher: psutil.Process) -> tuple[float, int, int]:
    """The most MiB, descriptors and threads that any rank holds."""
    ranks = launcher.children()
    return (
        max(rank.memory_info().rss for rank in ranks) / 2**20,
        max(rank.num_fds() for rank in ranks),
        max(rank.num_threads() for rank in ranks),
    )


def soak(line: str, steps: int, marks: list[int]) -> list[tuple[float, int, int]]:
    places = {"examples": ROOT / "examples", "configs": ROOT / "configs"}
    script, *flags = shlex.split(line)
    words = [word.format(**places) for word in (script, *COMMON.split(), *flags)]
    environment = os.environ | loopback_environment() | {"OMP_NUM_THREADS": "1"}
    seen, last_lines = [], deque[str](maxlen=60)
    with (
        tempfile.TemporaryDirectory() as folder,
        psutil.Popen(
            [*torchrun(4), *words, f"--train-iters={steps}"],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as launcher,
    ):
        for text in launcher.stdout:
            last_lines.append(text)
            found = re.search(r"iteration +(\d+)/.* lm loss", text)
            if found and int(found[1]) in marks:
                seen.append(usage(launcher))
    if launcher.returncode:
        sys.exit("".join(last_lines))
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="A multiple of 100, at least 300.")
    parser.add_argument("--jobs", type=int, nargs="+", choices=range(len(JOBS)))
    args = parser.parse_args()
    # Away from saves, and after the first save and validation, which allocate for good.
    marks = [125, args.steps // 100 * 50 + 25, args.steps - 25]
    print(f"| Job, at steps {', '.join(map(str, marks))} | Resident MiB | Descriptors | Threads |")
    print("|---|---|---|---|")
    for number, (name, line) in enumerate(JOBS.items()):
        if args.jobs is None or number in args.jobs:
            columns = zip(*soak(line, args.steps, marks), strict=True)
            cells = (", ".join(f"{value:.0f}" for value in column) for column in columns)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
