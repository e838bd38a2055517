"""Time `initialize_model_parallel` with and without our patches, as one rank of a fake world."""

import argparse
import contextlib
import io
import time

from mindspeed_ext import megatron_adaptor  # isort: split

import torch.distributed as dist
from megatron.core import parallel_state
from torch.testing._internal.distributed.fake_pg import FakeStore

from mindspeed_ext.patches import release

FLAGS = {
    "expert_parallel_order": "ep-tp-dp-pp",
    "hccl_group_buffer_adaptive": True,
    "seq_length": 4096,
    "micro_batch_size": 1,
    "hidden_size": 4096,
}


#: Which features' patches each case keeps. None keeps all, the device's among them.
CASES = {"stock": (), "group wrappers": ("expert-groups", "hccl-options"), "all patches": None}


def keep_only(features: tuple[str, ...] | None) -> None:
    megatron_adaptor.configure(**FLAGS)
    manager = megatron_adaptor.patch_manager
    for name in {patch.feature for patch in manager.patches}:
        if features is not None and name not in features:
            with manager.feature(name):
                pass  # registers nothing in place of what it had
    manager.apply_patches()


def seconds(world_size: int, features: tuple[str, ...] | None) -> float:
    """CPU time, since no communication happens."""
    keep_only(features)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    with contextlib.redirect_stdout(io.StringIO()):
        began = time.process_time()
        parallel_state.initialize_model_parallel(
            8, 8, expert_model_parallel_size=8, create_gloo_process_groups=False
        )
        spent = time.process_time() - began
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world-size", type=int, default=16384, help="a multiple of 512")
    parser.add_argument("--repeats", type=int, choices=range(1, 51), default=5, metavar="N")
    args = parser.parse_args()
    rounds = [[seconds(args.world_size, f) for f in CASES.values()] for _ in range(args.repeats)]
    best = dict(zip(CASES, map(min, zip(*rounds, strict=True)), strict=True))
    print(f"megatron-core {release.version()}, {args.world_size} ranks, best of {args.repeats}")
    for case, spent in best.items():
        print(f"{case:<16}{spent:.2f} s  {spent / best['stock'] - 1:+.0%}")


if __name__ == "__main__":
    main()
