"""Time a training step, and measure its memory, under DDP and each way of sharding."""

import argparse
import statistics
import time

from mindspeed_ext.local_ranks import run_ranks

MODEL = {
    "num_layers": 4,
    "hidden_size": 256,
    "ffn_hidden_size": 704,
    "num_attention_heads": 8,
    "num_query_groups": 8,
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
        "model": MODEL,
        "microbatches": options.microbatches * options.ranks,
        "seq_length": options.seq_length,
        "vocab_size": 2048,
    }
    return {
        name: (Trainer if name == "DDP" else InSameGroups)(Job(**shape, **fields))
        for name, fields in WAYS.items()
        if name != "Stage 2" or release.at_least("0.16")
    }


def measure(options: argparse.Namespace) -> dict[str, tuple[float, ...]]:
    """The ways take turns, so that a change in the machine's speed touches them alike."""
    import torch.distributed as dist

    from mindspeed_ext import settings
    from mindspeed_ext.patches.sharded import memory

    trainers = build(options)
    seconds = {name: [] for name in trainers}
    for number in range(options.steps + 1):
        for name, trainer in trainers.items():
            with settings.override(
                **{"zero_stage": 0, "optimization_level": 2} | trainer.job.flags
            ):
                dist.barrier()
                start = time.perf_counter()
                trainer.forward_backward(number)
                trainer.optimizer.step()
                dist.barrier()
                seconds[name].append(time.perf_counter() - start)
    return {
        name: (
            statistics.median(seconds[name][1:]),
            memory.optimizer_bytes(trainer.optimizer, trainer.models[0]),
            *gradient_memory(trainer),
        )
        for name, trainer in trainers.items()
    }


def gradient_memory(trainer) -> tuple[int, int]:
    from mindspeed_ext import settings
    from mindspeed_ext.patches.sharded import memory

    flags, model = {"zero_stage": 0} | trainer.job.flags, trainer.models[0]
    with settings.override(**flags), memory.watching_gradients(model) as seen:
        trainer.forward_backward(0)
    return seen[-1], max(seen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"ranks": 2, "microbatches": 4, "seq-length": 128, "steps": 7}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    ranks = run_ranks(measure, options.ranks, options)
    rows = {
        name: list(map(max, zip(*(rank[name] for rank in ranks), strict=True))) for name in ranks[0]
    }
    print("| | Step | Over DDP's | Optimizer state | Gradients kept | Gradients at their peak |")
    print("|---|---|---|---|---|---|")
    for name, (step, *sizes) in rows.items():
        megabytes = " | ".join(f"{size / 1e6:.1f} MB" for size in sizes)
        print(f"| {name} | {step:.3f} s | {step / rows['DDP'][0]:.2f} | {megabytes} |")


if __name__ == "__main__":
    main()
