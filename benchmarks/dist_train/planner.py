"""Time the whole `plan --auto` command, for one encoder and for two."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ONE = (Path(__file__).parents[2] / "configs" / "plan-auto.yaml").read_text()
AUDIO = """  - name: audio
    forward_only: true
    args: {num_layers: 32, hidden_size: 1280, num_attention_heads: 20, seq_length: 1500}
    cost: {units: [0, 0, 0, 1, 1, 4]}
  - name: gpt
    inputs: [vit, audio]
"""
#: Devices, and samples a step.
JOBS = [(8, 64), (64, 512), (1024, 2048), (1024, 16384), (16384, 16384)]


def cpu_seconds(path: Path, devices: int, samples: int) -> float:
    command = [sys.executable, "-m", "mindspeed_ext", "plan", "--auto", path, "--bf16"]
    command += [f"--world-size={devices}", f"--global-batch-size={samples}", "--device-memory=64"]
    command += ["--use-distributed-optimizer", "--html", path.with_suffix(".html")]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    print("| Devices | Global batch | One encoder | Two encoders |\n|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "one.yaml"), Path(folder, "two.yaml")
        for path, text in zip(paths, (ONE, ONE.replace("  - name: gpt\n", AUDIO)), strict=True):
            path.write_text(text)
        for devices, samples in JOBS:
            times = " | ".join(f"{cpu_seconds(path, devices, samples):.1f} s" for path in paths)
            print(f"| {devices:,} | {samples:,} | {times} |", flush=True)


if __name__ == "__main__":
    main()
