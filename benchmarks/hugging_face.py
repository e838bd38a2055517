"""Time loading and saving a Hugging Face model in fp32, beside transformers and plain copies.

mbridge is timed too if it is installed, which needs megatron-core 0.16.
"""

import argparse
import gc
import os
import shutil
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from mindspeed_ext import hf  # isort: split

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from safetensors.torch import load_file

from mindspeed_ext.hf.source import folder_of
from mindspeed_ext.local_ranks import run_ranks

LAYOUTS = {"TP1": (1, 1), "PP2": (1, 2), "TP3": (3, 1)}


def milliseconds(step, repeats, scratch):
    """The median, of the slowest rank. `step` gets a path that does not exist yet."""
    times = []
    for _ in range(repeats + 1):
        gc.collect()
        dist.barrier()
        start = time.perf_counter()
        result = step(scratch / "out")
        dist.barrier()
        times.append(time.perf_counter() - start)
        del result
        if dist.get_rank() == 0:
            shutil.rmtree(scratch / "out", ignore_errors=True)
    return 1000 * median(times[1:])


def ours(folder, repeats, scratch, tp, pp):
    parallel_state.initialize_model_parallel(tp, pp)
    stored = hf.source.read_config(folder)  # without the tokenizer, as in transformers' case

    def load(_):
        return hf.build_model(hf.transformer_config(stored, "fp32"), folder)

    model = load(None)
    steps = [
        load,
        lambda _: hf.load_weights(model, folder),
        lambda out: hf.save_pretrained(model, out),
        lambda _: sum(1 for _ in hf.export_weights(model)),
    ]
    return [milliseconds(step, repeats, scratch) for step in steps]


def bridge(folder, repeats, scratch, tp, pp):
    from mbridge import AutoBridge

    parallel_state.initialize_model_parallel(tp, pp)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    peer = AutoBridge.from_config(hf.source.read_config(folder), dtype=torch.float32)

    def load(_):
        return peer.get_model(str(folder), bf16=False)

    def save(out):
        peer.save_weights(model, str(out))
        if dist.get_rank() == 0:
            flush(out)

    model = load(None)
    steps = [
        load,
        lambda _: peer.load_weights(model, str(folder)),
        save,
        lambda _: sum(1 for _ in peer.export_weights(model)),
    ]
    return [milliseconds(step, repeats, scratch) for step in steps]


def flush(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def peers(folder, repeats, scratch):
    from transformers import AutoModelForCausalLM

    from mindspeed_ext.patches.fused_ops import cpu

    cpu.keep_freed_memory(lambda: None)  # as building our model does, which spares page faults

    def load(_):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def read():
        return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}

    def write(out):
        out.mkdir()
        with (out / "plain").open("wb") as file:
            file.writelines(tensor.numpy().data for tensor in plain.values())
        flush(out)

    model, plain = load(None), {name: value.float() for name, value in read().items()}
    theirs = [
        load,
        lambda _: model.load_state_dict(read(), strict=False),
        lambda out: (model.save_pretrained(out), flush(out)),
    ]
    limits = [
        lambda _: [value.float() for value in read().values()],
        lambda _: [plain[name].copy_(value) for name, value in read().items()],
        write,
        lambda _: sum(len(value.clone()) for value in plain.values()),
    ]
    return [[milliseconds(step, repeats, scratch) for step in steps] for steps in (theirs, limits)]


def show(rows):
    print("\n| ms | build and load | load into a model | save and flush | `export_weights` |")
    print("|---|--:|--:|--:|--:|")
    for name, times in rows.items():
        print(f"| {name} |", *(f"{t:.0f} |" if t else "|" for t in times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["TP1"])
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        shared = folder_of(args.model, weights=True), args.repeats, Path(scratch)
        for name in args.layouts:
            tp, pp = LAYOUTS[name]
            rows[f"ours, {name}"] = run_ranks(ours, tp * pp, *shared, tp, pp)[0]
            if find_spec("mbridge") and pp == 1:  # it cannot load tied embeddings under PP
                rows[f"mbridge, {name}"] = run_ranks(bridge, tp * pp, *shared, tp, pp)[0]
        theirs, limits = run_ranks(peers, 1, *shared)[0]
    show(rows | {"transformers": [*theirs, None], "plain copies, one thread": limits})


if __name__ == "__main__":
    main()
