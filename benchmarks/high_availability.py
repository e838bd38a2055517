"""Time what `--enable-high-availability` adds to a step, and a survivor's save.

Runs examples/pretrain_gpt.py on two ranks, so it needs megatron-core 0.19. The guard is on in
every other step of one run, which keeps the machine's drift out of the comparison.
"""

import contextlib
import io
import itertools
import os
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from mindspeed_ext.local_ranks import run_ranks

SCRIPT = Path(__file__).parents[1] / "examples" / "pretrain_gpt.py"
FLAGS = """
    --num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length 128 --mock-data
    --max-position-embeddings 128 --micro-batch-size 1 --global-batch-size 2 --train-iters 70
    --lr 1e-4 --tokenizer-type NullTokenizer --vocab-size 8000 --eval-iters 0 --num-workers 0
    --eval-interval 1000 --log-interval 1000 --use-distributed-optimizer --save-interval 1000
    --enable-high-availability
"""
_TRAINING = "megatron.training.training"


def measure(folder: str) -> dict[str, Any]:
    import torch.distributed as dist

    from mindspeed_ext.megatron_adaptor import patch_manager
    from mindspeed_ext.patches.high_availability import training

    found: dict[str, Any] = {"starts": []}

    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        rescuer = found.setdefault("rescuer", training._run.rescuer)
        training._run.rescuer = rescuer if len(found["starts"]) % 2 else None
        found["starts"].append(time.perf_counter())
        return original(*args, **kwargs)

    def finish(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        rescuer, started = found.pop("rescuer"), time.perf_counter()
        for _ in range(200):
            rescuer.wait_for_all()
            rescuer.finish_step()
        found["alone"] = (time.perf_counter() - started) / 200
        if dist.get_rank() == 1:
            time_save(rescuer, found)
        dist.barrier()
        raise SystemExit

    for name, fn in (("train_step", step), ("train", finish)):
        target = f"{_TRAINING}.{name}"
        patch_manager.register_patch(target, fn, mode="wrap", reason="Times it.", order=99)
    patch_manager.apply_patches()
    sys.argv = [str(SCRIPT), *FLAGS.split(), "--save", folder, "--load", folder]
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return found


def time_save(rescuer: Any, found: dict[str, Any]) -> None:
    started = time.perf_counter()
    rescuer._save(rescuer.guard._snapshot)
    found["save"] = time.perf_counter() - started
    found["bytes"] = sum(path.stat().st_size for path in rescuer.guard.rescue_folder.rglob("*.pt"))
    data = os.urandom(found["bytes"])
    started = time.perf_counter()
    with (rescuer.guard.rescue_folder / "raw").open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    found["raw"] = time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        found = run_ranks(measure, 2, folder)[1]
    starts = found["starts"][10:]
    steps = [(later - earlier) * 1000 for earlier, later in itertools.pairwise(starts)]
    off, on = statistics.median(steps[::2]), statistics.median(steps[1::2])
    rows = {
        "A step, unguarded": f"{off:.1f} ms",
        "A step, guarded": f"{on:.1f} ms ({on / off - 1:+.1%})",
        "The guard's work in a step, alone": f"{found['alone'] * 1000:.2f} ms",
        f"A survivor's save of {found['bytes'] / 1e6:.0f} MB": f"{found['save'] * 1000:.0f} ms",
        "One write and fsync of as many bytes": f"{found['raw'] * 1000:.0f} ms",
    }
    print("| Case | Time |", "|---|---|", *(f"| {k} | {v} |" for k, v in rows.items()), sep="\n")


if __name__ == "__main__":
    main()
