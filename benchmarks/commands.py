"""Time each command from start to exit, on a small input and on one at least ten times as large."""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIGS = Path(__file__).parents[1] / "configs"
LAYOUT = "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2"
AUTO = "plan --auto {configs}/plan-auto.yaml --device-memory 64 --bf16 --use-distributed-optimizer"
#: A command, then a name and more arguments for each input.
COMMANDS = {
    "plan": (
        f"plan {LAYOUT} --html plan.html",
        {"8 ranks": "--world-size 8", "16,384 ranks": "--world-size 16384"},
    ),
    "plan --auto": (
        AUTO,
        {
            "8 devices": "--world-size 8 --global-batch-size 64",
            "10,240 devices": "--world-size 10240 --global-batch-size 10240",
        },
    ),
    "verify": (
        f"verify {LAYOUT}",
        {
            "8 ranks": "--world-size 8",
            "4,096 ranks, shrunk to 16": "--world-size 4096 --context-parallel-size 4",
        },
    ),
    "doctor": ("doctor", {"plain": "", "with the self-test": "--self-test"}),
    "demo": ("demo --steps 20", {"1 MB of text": "1.txt", "60 MB of text": "60.txt"}),
}


def seconds(line: str, folder: str) -> float:
    words = [word.format(configs=CONFIGS) for word in shlex.split(line)]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "mindspeed_ext", *words], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"mindspeed-ext {line}\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    names = parser.parse_args().commands
    print("| Command | Small input | Seconds | Large input | Seconds |\n|---|---|--:|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in (1, 60):
            Path(folder, f"{megabytes}.txt").write_text(
                "Some words to learn\n" * 50_000 * megabytes
            )
        for name in names:
            line, inputs = COMMANDS[name]
            cells = (
                f"{size} | {seconds(f'{line} {more}', folder):.1f}" for size, more in inputs.items()
            )
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
