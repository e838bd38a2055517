"""Measure what the import line adds to importing Megatron, in fresh interpreters taking turns.

Without the import line some releases do not import at all where triton is missing, so run this
with a torch build that brings it.
"""

import argparse
import subprocess
import sys
from statistics import median

from mindspeed_ext.patches import release

_TIMED = """
import time
began = time.{clock}()
{imports}
print(time.{clock}() - began)
"""


def seconds(modules: list[str], clock: str) -> float:
    code = _TIMED.format(clock=clock, imports="\n".join(f"import {name}" for name in modules))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"importing {', '.join(modules)} failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, choices=range(1, 51), default=7, metavar="N")
    parser.add_argument("--clock", choices=("perf_counter", "process_time"), default="perf_counter")
    args = parser.parse_args()
    megatron = "megatron.training" if release.has_training() else "megatron.core"
    programs = [megatron], ["mindspeed_ext.megatron_adaptor", megatron]
    # The first round fills the bytecode and file caches.
    rounds = [[seconds(p, args.clock) for p in programs] for _ in range(args.repeats + 1)][1:]
    alone, adapted = map(median, zip(*rounds, strict=True))
    added = median(after - before for before, after in rounds)
    print(f"| megatron-core | `import {megatron}` | after the import line | added |")
    print("|---|--:|--:|--:|")
    print(f"| {release.version()} | {alone:.2f} s | {adapted:.2f} s | {added:+.2f} s |")


if __name__ == "__main__":
    main()
