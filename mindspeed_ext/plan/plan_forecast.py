"""The placement that `plan --auto` chose, in words, as JSON and as a timeline."""

from argparse import Namespace
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from mindspeed_ext.dist_train.config import DEGREES, SubModel
from mindspeed_ext.plan import plan_dist_train
from mindspeed_ext.plan.auto import files, stages
from mindspeed_ext.plan.auto.prediction import Prediction, Problem
from mindspeed_ext.plan.auto.search import Result, search
from mindspeed_ext.plan.plan_dist_train import DistPlan
from mindspeed_ext.utils.flags import flag

MOST_ROWS, MOST_BARS, MOST_OTHERS = 32, 20_000, 4
_GB = 2**30


@dataclass(frozen=True)
class AutoPlan(DistPlan):
    problem: Problem
    result: Result

    @property
    def launch(self) -> str:
        problem, machine = self.problem, self.problem.machine
        words = f"--micro-batch-size {self.result.best.micro_batch_size} "
        words += f"--global-batch-size {problem.global_batch_size}"
        words += " --use-distributed-optimizer" if machine.sharded_optimizer else ""
        words += " --calculate-per-token-loss" if problem.per_token_loss else ""
        return f"{problem.world_size} ranks, {'16-bit' if machine.width == 2 else 'fp32'}, {words}"

    @property
    def config_text(self) -> str:
        return files.text(self.result.best, self.launch)

    @property
    def forecast(self) -> list[str]:
        best, problem = self.result.best, self.problem
        lines = [
            f"Planned for {self.launch}",
            f"Chosen: {describe(best)}",
            f"Predicted (simulated): {best.step_time:.4g} s a step, {fmean(best.idle):.0%} idle, "
            f"{max(best.memory) / _GB:.3g} of {problem.machine.memory / _GB:g} GB; "
            f"all computation divided by the devices is {problem.ideal:.4g} s",
        ]
        for name, block in self._blocks.items():
            lines.append(
                f"  ranks of {name}: {block['idle']:.0%} idle, {block['memory_gb']:.3g} GB"
            )
        if problem.balanced and any(
            len({*m.cost.get("units", ())}) > 1 for m in best.config.models
        ):
            lines.append(
                "This counts on balance: give the dataset sample_cost, or add --no-balance."
            )
        others = self.result.others[:MOST_OTHERS]
        return lines + [f"Next: {other.step_time:.4g} s with {describe(other)}" for other in others]

    @property
    def _blocks(self) -> dict[str, dict[str, float]]:
        best = self.result.best
        blocks = {owner.name: best.config.ranks(owner) for owner in best.config.owners}
        return {
            name: {
                "idle": fmean(best.idle[ranks.start : ranks.stop]),
                "memory_gb": max(best.memory[ranks.start : ranks.stop]) / _GB,
            }
            for name, ranks in blocks.items()
        }

    @property
    def details(self) -> list[str]:
        return [*self.forecast, *super().details]

    def as_json(self) -> dict[str, Any]:
        best = self.result.best
        return super().as_json() | {
            "config": {"model_config": files.entries(best)},
            "micro_batch_size": best.micro_batch_size,
            "prediction": {
                "step_seconds": best.step_time,
                "ideal_seconds": self.problem.ideal,
                "idle": fmean(best.idle),
                "memory_gb": max(best.memory) / _GB,
                "by_host": self._blocks,
            },
        }

    def timeline(self) -> dict[str, Any]:
        """The last simulated step on some ranks, in per cent of its length."""
        best = self.result.best
        start = min(best.period[0], *(span.start.min() for span in best.spans))
        seconds, ranks = best.period[1] - start, _shown(best)
        rows: dict[int, list[Any]] = {rank: [] for rank in ranks}
        for name, kind, microbatch, first, width, starts, ends in best.spans:
            for rank in ranks:
                if 0 <= (at := (rank - first) // width) < len(starts) and ends[at] > starts[at]:
                    times = starts[at] - start, ends[at] - starts[at]
                    bar = [round(100 * float(time) / seconds, 3) for time in times]
                    rows[rank].append([*bar, best.config.named(name).model_index, kind, microbatch])
        while sum(map(len, rows.values())) > MOST_BARS and len(rows) > 2:
            rows = dict(list(rows.items())[::2])
        return {
            "seconds": seconds,
            "names": [model.name for model in best.config.models],
            "rows": [{"label": self._label(rank), "bars": bars} for rank, bars in rows.items()],
        }

    def _label(self, rank: int) -> str:
        name = self.placement.config.at(rank).name
        return f"rank {rank}: {name}, stage {self.placement.stage_of(rank, name).number}"


def _shown(best: Prediction) -> list[int]:
    """The first rank of each stage's first few replicas."""
    owners = best.config.owners
    each = max(MOST_ROWS // sum(owner.pipeline_model_parallel_size for owner in owners), 1)
    if len(best.memory) <= MOST_ROWS // 2:
        return list(range(len(best.memory)))
    return [
        best.config.ranks(owner).start
        + (stage * stages.replicas(owner) + replica) * stages.width(owner)
        for owner in owners
        for stage in range(owner.pipeline_model_parallel_size)
        for replica in range(min(each, stages.replicas(owner), 8))
    ]


def describe(prediction: Prediction) -> str:
    models = "; ".join(map(_describe, prediction.config.models))
    return f"{models}; micro-batch size {prediction.micro_batch_size}"


def _describe(model: SubModel) -> str:
    sizes = {
        "TP": model.tensor_model_parallel_size,
        "CP": model.context_parallel_size,
        "PP": model.pipeline_model_parallel_size,
        "DP": stages.replicas(model),
    }
    facts = [" x ".join(f"{axis} {n}" for axis, n in sizes.items() if n > 1 or axis == "DP")]
    if model.expert_model_parallel_size > 1:
        facts.append(f"EP {model.expert_model_parallel_size}")
    if model.args.get("recompute_granularity") == "full":
        facts.append("recomputed")
    if model.shares:
        facts.append(f"shares {model.shares}, {model.ahead} ahead")
    return f"{model.name} {', '.join(facts)}"


def build(problem: Problem, args: Namespace, passed_over: list[str]) -> AutoPlan:
    result = search(problem)
    chosen = Namespace(**vars(args) | {"micro_batch_size": result.best.micro_batch_size})
    plan = plan_dist_train.build(result.best.config, chosen, passed_over)
    given = [word.partition("=")[0] for word in passed_over if word.startswith("--recompute")]
    if given := given + (["--recompute-modules"] if args.recompute_modules else []):
        plan.notes.append(f"The prediction leaves out {', '.join(given)}; set them under args.")
    if given := [flag(name) for name in DEGREES if getattr(args, name) is not None]:
        plan.notes.append(f"The search passes over {', '.join(given)}; set degrees in the file.")
    for model in () if args.disable_bias_linear else result.best.config.models:
        if model.args.get("num_experts") and model.tensor_model_parallel_size > 1:
            plan.notes.append(
                f"From megatron-core 0.16, the experts of '{model.name}' need "
                "--disable-bias-linear under TP. To keep their biases, give it TP 1 in the file."
            )
    return AutoPlan(**vars(plan), problem=problem, result=result)
