"""`mindspeed-ext demo`: train a small MoE GPT on two ranks and show the loss."""

import argparse
import statistics
import time
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from mindspeed_ext import device
from mindspeed_ext.demo import core_loop, corpus, job, megatron_loop
from mindspeed_ext.local_ranks import RankError, two_ranks_if_possible
from mindspeed_ext.patches import changes, release


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="mindspeed-ext demo", description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, help="a UTF-8 file (default: Python's language reference)"
    )
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    text = corpus.read(args.text)
    device_name, ranks = device.current().name, two_ranks_if_possible()
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(
        f"Training a GPT with {job.EXPERTS} experts on {len(text):,} bytes of "
        f"{args.text or 'the Python language reference'}\n"
        f"device {device_name}, {ranks} ranks, EP={ranks}, megatron-core {release.version()}"
    )
    train = megatron_loop.train
    if not (release.has(changes.MODEL_CONFIGS) and release.has_training()):
        console.print("pretrain_gpt.py needs megatron-core 0.19; using megatron.core's schedule")
        train = core_loop.train

    losses: list[float] = []
    stride, started = max(1, args.steps // 10), time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("training", total=args.steps)

        def report(loss: float) -> None:
            losses.append(loss)
            progress.advance(task)
            if len(losses) == 1 or len(losses) % stride == 0:
                console.print(f"step {len(losses):>5}/{args.steps}  loss {loss:.3f}")

        try:
            train(text, args.steps, ranks, report)
        except RankError as error:
            console.print(f"mindspeed-ext demo: {error}")
            return 1
    final = statistics.fmean(losses[-stride:])
    console.print(f"loss {losses[0]:.3f} -> {final:.3f} in {time.monotonic() - started:.0f} s")
    return 0
