"""Time a training step, and measure its memory, under DDP and each way of sharding."""

import argparse
import operator
import random
import statistics
import time

from mindspeed_ext.local_ranks import run_ranks

MODEL = {
    "hidden_size": 192,
    "ffn_hidden_size": 512,
    "num_attention_heads": 6,
    "num_query_groups": 6,
    "kv_channels": 32,
}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 1_000_000}
WAYS = {
    "DDP": {},
    "Stage 1": {"flags": {"zero_stage": 1}},
    "Stage 1, overlap": {"flags": {"zero_stage": 1}, "ddp": OVERLAP},
    "Stage 1, offload": {"flags": {"zero_stage": 1}, "optimizer": {"optimizer_cpu_offload": True}},
    "Stage 2": {"flags": {"zero_stage": 2}},
    "Stage 1 on stock layers": {"flags": {"zero_stage": 1, "optimization_level": 0}},
}


def build(options: argparse.Namespace) -> dict:
    from mindspeed_ext.parity.trainer import Job, Trainer  # isort: split

    from mindspeed_ext.parity import model
    from mindspeed_ext.patches import release

    class InSameGroups(Trainer):
        def build(self) -> tuple:
            config = model.transformer_config(self.job)
            return config, model.build_chunks(self.job, config)

    shape = {
        "model": MODEL | {"num_layers": options.layers},
        "microbatches": options.microbatches * options.ranks,
        "seq_length": options.seq_length,
        "vocab_size": 2048,
    }
    return {
        name: (Trainer if name == "DDP" else InSameGroups)(Job(**shape, **fields))
        for name, fields in WAYS.items()
        if name != "Stage 2" or release.at_least("0.16")
    }


def take_turn(trainer, number: int) -> float:
    import torch.distributed as dist

    from mindspeed_ext import megatron_adaptor

    megatron_adaptor.configure(**trainer.job.flags)
    dist.barrier()
    start = time.perf_counter()
    trainer.forward_backward(number)
    trainer.optimizer.step()
    dist.barrier()
    return time.perf_counter() - start


def warm_up(trainer) -> tuple[int, int, int]:
    """Returns the bytes of optimizer state, of gradients kept, and of gradients at their peak."""
    from tests.patches.sharded_optimizer import memory

    model = trainer.models[0]
    with memory.watching_gradients(model) as seen:
        take_turn(trainer, 0)
    return memory.optimizer_bytes(trainer.optimizer, model), seen[-1], max(seen)


def has_passed(deadline: float) -> bool:
    import torch

    late = torch.tensor(int(time.monotonic() > deadline)).cuda()
    torch.distributed.broadcast(late, 0)
    return bool(late)


def measure(options: argparse.Namespace) -> tuple[dict, dict]:
    """The ways take turns in shuffled rounds, so that the machine's changes touch them alike."""
    trainers = build(options)
    sizes = {name: warm_up(trainer) for name, trainer in trainers.items()}
    seconds = {name: [] for name in trainers}
    deadline, order = time.monotonic() + options.seconds, random.Random(0)
    while not (seconds["DDP"] and has_passed(deadline)):
        for name in order.sample(list(trainers), len(trainers)):
            seconds[name].append(take_turn(trainers[name], len(seconds[name]) + 1))
    return seconds, sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"ranks": 2, "layers": 12, "microbatches": 4, "seq-length": 128, "seconds": 50}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    ranks = run_ranks(measure, options.ranks, options)
    seconds = ranks[0][0]
    print(f"Medians of {len(seconds['DDP'])} rounds\n")
    print("| | Step | Over DDP's | Optimizer state | Gradients kept | Gradients at their peak |")
    print("|---|---|---|---|---|---|")
    for name, times in seconds.items():
        ratio = statistics.median(map(operator.truediv, times, seconds["DDP"]))
        largest = map(max, zip(*(sizes[name] for _, sizes in ranks), strict=True))
        megabytes = " | ".join(f"{size / 1e6:.1f} MB" for size in largest)
        print(f"| {name} | {statistics.median(times):.3f} s | {ratio:.2f} | {megabytes} |")


if __name__ == "__main__":
    main()
