"""Time a training step on the fused path, on stock Megatron's local layers and in transformers.

The contenders take turns, step by step, so that a change in the machine's speed hits them all.
The large cases would not fit a device together, so there one contender runs after another.
Prints Markdown tables. transformers is left out if it is not installed.
"""

import argparse
import importlib.util
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

import step_worker
from step_cases import CASES, LARGE_CASES, Case


@dataclass(frozen=True)
class Result:
    step: float
    optimizer: float
    peak_bytes: int


Workers = dict[str, ProcessPoolExecutor]
Row = tuple[Case, float, dict[str, Result]]


def _take_turns(workers: Workers, case: Case, repeats: int, clock: str) -> dict[str, Result]:
    for built in [pool.submit(step_worker.build, name, case) for name, pool in workers.items()]:
        built.result()
    peaks = {}
    for name, pool in workers.items():
        pool.submit(step_worker.step, clock).result()  # It compiles, and makes Adam's state.
        peaks[name] = pool.submit(step_worker.peak_bytes).result()
    times: dict[str, list[list[float]]] = {name: [] for name in workers}
    for _ in range(repeats):
        for name, pool in workers.items():
            times[name].append(pool.submit(step_worker.step, clock).result())
    for pool in workers.values():
        pool.submit(step_worker.release).result()
    medians = {name: map(median, zip(*times[name], strict=True)) for name in workers}
    return {name: Result(*medians[name], peaks[name]) for name in workers}


def measure(workers: Workers, case: Case, repeats: int, clock: str) -> Row:
    """The case, the machine's matmul rate at the time, and each contender's medians."""
    results: dict[str, Result] = {}
    alone = [{name: pool} for name, pool in workers.items()]
    for together in alone if case in LARGE_CASES.values() else [workers]:
        results |= _take_turns(together, case, repeats, clock)
    return (
        case,
        workers["ours"].submit(step_worker.matmul_rate, case.dtype, clock).result(),
        results,
    )


def _table(title: str, header: list[str], lines: list[list[str]]) -> str:
    rule = ["---", *["--:"] * len(header)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in ([title, *header], rule, *lines))


def time_table(rows: list[Row], names: list[str]) -> str:
    lines = []
    for case, rate, results in rows:
        limit, ours = case.flops() / rate, results["ours"].step
        seconds = [f"{1e3 * results[name].step:.0f}" for name in names]
        ratios = [f"{results[name].step / ours:.2f}x" for name in names[1:]]
        lines.append([case.label, *seconds, *ratios, f"{1e3 * limit:.0f}", f"{limit / ours:.0%}"])
    ratios = [f"speed-up over {name}" for name in names[1:]]
    return _table("Forward and backward, ms", [*names, *ratios, "limit", "limit / ours"], lines)


def cost_table(rows: list[Row], names: list[str]) -> str:
    lines = [
        [
            case.label,
            *(f"{results[name].peak_bytes / 2**20:.0f}" for name in names),
            *(f"{1e3 * results[name].optimizer:.0f}" for name in names),
        ]
        for case, _, results in rows
    ]
    header = [f"{what}, {name}" for what in ("peak MiB", "optimizer ms") for name in names]
    return _table("Memory and optimizer", header, lines)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES | LARGE_CASES, default=list(CASES))
    parser.add_argument("--repeats", type=_positive, default=7, help="timed steps a case")
    parser.add_argument("--threads", type=_positive, default=1, help="CPU threads")
    parser.add_argument(
        "--clock",
        choices=("perf_counter", "process_time"),
        default="perf_counter",
        help="process_time is steadier for one thread on a shared CPU",
    )
    args = parser.parse_args()
    names = [
        "ours",
        "stock",
        *(["transformers"] if importlib.util.find_spec("transformers") else []),
    ]
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                ProcessPoolExecutor(1, context, step_worker.start, (args.threads,))
            )
            for name in names
        }
        rows = []
        for name in args.cases:
            print(f"timing {name}", file=sys.stderr)
            rows.append(measure(workers, (CASES | LARGE_CASES)[name], args.repeats, args.clock))
        machine = workers["ours"].submit(step_worker.describe).result()
    rate = median(rate for _, rate, _ in rows)
    heading = f"{machine}; matmul at {rate / 1e9:.0f} GFLOP/s; median of {args.repeats} steps."
    print(heading, time_table(rows, names), cost_table(rows, names), sep="\n\n")


if __name__ == "__main__":
    main()
