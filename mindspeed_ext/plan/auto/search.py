"""Find the fastest placement that fits: rank many by a rough estimate, and simulate the best."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.plan.auto import stages
from mindspeed_ext.plan.auto.options import Option, Options
from mindspeed_ext.plan.auto.prediction import STEPS, Prediction, Problem, predict, schedule_of

#: The simulated actions that one search may take. A count, so that its result is repeatable.
EFFORT = 30_000
#: How far behind the best estimate a placement is still worth simulating.
_MARGIN = 1.3
#: Beyond these, a straight line through measured times says too little.
_MICRO_BATCH_SIZES = (1, 2, 4)
_DRAFTS_KEPT, _WAYS_A_LAYOUT = 32, 2


class Draft(NamedTuple):
    """A placement of the last few sub-models."""

    size: int
    #: From the last sub-model on back.
    options: tuple[Option, ...]
    #: By owner: its seconds and its memory, with those of its colocated models.
    blocks: dict[str, tuple[float, float]]
    free: int

    @property
    def seconds(self) -> float:
        busiest = max(seconds for seconds, _ in self.blocks.values())
        return busiest + sum(option.delay for option in self.options)

    def adding(self, option: Option) -> "Draft":
        model = option.model
        seconds, memory = self.blocks.get(owner := model.shares or model.name, (0, 0))
        blocks = self.blocks | {owner: (seconds + option.seconds, memory + option.memory)}
        free = self.free - (0 if model.shares else model.world_size)
        return Draft(self.size, (*self.options, option), blocks, free)


class Result(NamedTuple):
    best: Prediction
    #: The others that were simulated and fit, fastest first. They ran one step, as did `first`.
    others: list[Prediction]


def search(problem: Problem) -> Result:
    drafts, spent = _drafts(problem), 0
    fitting: list[Prediction] = []
    finals: list[Prediction] = []
    over: list[Prediction] = []
    for draft in drafts:
        if fitting and (spent > EFFORT or draft.seconds > _MARGIN * drafts[0].seconds):
            break
        if spent > 4 * EFFORT:
            break
        schedule = schedule_of(problem, _config(problem, draft), draft.size)
        prediction = predict(problem, schedule, steps=1)
        (fitting if _fits(problem, prediction) else over).append(prediction)
        spent += _effort(problem, prediction)
    fitting.sort(key=lambda prediction: prediction.step_time)
    spent = 0
    while fitting and not (finals and spent + STEPS * _effort(problem, fitting[0]) > EFFORT):
        steps = STEPS if STEPS * _effort(problem, fitting[0]) <= EFFORT else 2
        prediction = predict(problem, fitting.pop(0).schedule, steps)
        (finals if _fits(problem, prediction) else over).append(prediction)
        spent += steps * _effort(problem, prediction)
    if not finals:
        raise _nothing_fits(problem, over)
    best, *others = sorted(finals, key=lambda prediction: prediction.step_time)
    return Result(best, others + fitting)


def _effort(problem: Problem, prediction: Prediction) -> int:
    """An action of many ranks counts for more, and so does balancing a batch."""
    actions = len(prediction.schedule.actions)
    return actions + actions * problem.world_size // 2048 + problem.global_batch_size // 4


def _fits(problem: Problem, prediction: Prediction) -> bool:
    return max(prediction.memory) <= problem.machine.memory


def _nothing_fits(problem: Problem, over: list[Prediction]) -> ConfigError:
    memory = problem.machine.memory
    roomy = replace(problem, machine=replace(problem.machine, memory=float("inf")))
    if not over and not _drafts(roomy):
        return ConfigError(
            f"no placement uses exactly {problem.world_size} devices. Each sub-model's DP size "
            f"times its micro-batch size must divide --global-batch-size "
            f"{problem.global_batch_size}, TP its heads and MLP size, and the file's own sizes "
            "must hold."
        )
    least = min((max(prediction.memory) for prediction in over), default=0)
    nearest = f" The nearest that was simulated needs {least / 2**30:.3g} GB." if over else ""
    return ConfigError(
        f"no placement on {problem.world_size} devices fits into {memory / 2**30:g} GB.{nearest}"
    )


def _config(problem: Problem, draft: Draft) -> Config:
    return Config(problem.config.path, tuple(option.model for option in reversed(draft.options)))


def _drafts(problem: Problem) -> list[Draft]:
    """Whole placements, by their estimates."""
    *earlier, last = (Options(problem, model) for model in problem.config.models)
    sizes = _MICRO_BATCH_SIZES if any(cost.overhead for cost in problem.costs.values()) else (1,)
    starts = [
        Draft(size, (), {}, problem.world_size).adding(option)
        for size in ((problem.micro_batch_size,) if problem.micro_batch_size else sizes)
        for option in last.last(size)
        if option.memory <= problem.machine.memory
    ]
    found, best = [], float("inf")
    for start in sorted(starts, key=lambda draft: draft.seconds):
        if start.seconds > _MARGIN * best:
            break
        drafts = [start]
        for options in reversed(earlier):
            drafts = [d for draft in drafts for d in _grown(draft, options, options is earlier[0])]
            drafts = _promising(drafts, options is earlier[0])
        found += (whole := [draft for draft in drafts if not draft.free])
        best = min([best, *(draft.seconds for draft in whole)])
    return sorted(found, key=lambda draft: draft.seconds)


def _promising(drafts: list[Draft], whole: bool) -> list[Draft]:
    """The best few, of those that leave each number of devices free."""
    kept, seen = [], Counter[int]()
    for draft in sorted(drafts, key=lambda draft: draft.seconds):
        seen[draft.free] += 1
        if seen[draft.free] <= (_DRAFTS_KEPT if whole or not draft.free else 2):
            kept.append(draft)
    return kept


def _grown(draft: Draft, options: Options, is_final: bool) -> Iterator[Draft]:
    """`draft` with each way to place one more sub-model."""
    placed = [option.model for option in draft.options]
    samples = draft.size * stages.replicas(placed[0])
    for owner in () if is_final and draft.free else (m for m in placed if not m.shares):
        room = options.problem.machine.memory - draft.blocks[owner.name][1]
        ways, seen = (
            options.shared(
                owner.name, owner.world_size, samples, draft.size, _depth(placed, owner)
            ),
            Counter[str](),
        )
        for option in (option for option in ways if option.memory <= room):
            seen[layout := repr((option.model.degrees, option.model.args))] += 1
            if seen[layout] <= _WAYS_A_LAYOUT:
                yield draft.adding(option)
    for world in [draft.free] if is_final else options.grids:
        if 0 < world <= draft.free:
            after = _depth(placed, placed[0]) + 1
            yield from map(draft.adding, options.own(world, samples, draft.size, after))


def _depth(placed: list[SubModel], owner: SubModel) -> int:
    """The stages after the first of `owner`, if it feeds the last sub-model or is that."""
    return sum(m.pipeline_model_parallel_size for m in placed if m in (owner, placed[0])) - 1
