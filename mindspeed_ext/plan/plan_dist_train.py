"""A plan for `--dist-train`: the sub-models, their boundaries, and each one's groups."""

from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Any

from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.dist_train.placement import Edge, Placement, Stage
from mindspeed_ext.plan import plan_model
from mindspeed_ext.plan.plan_model import Plan
from mindspeed_ext.process_groups import summary
from mindspeed_ext.process_groups.layout import Layout


@dataclass(frozen=True)
class DistPlan(Plan):
    """Its rows are those of all sub-models, as `name/group`."""

    placement: Placement
    plans: dict[str, Plan]
    micro_batch_sizes: dict[str, int | None]

    @property
    def headline(self) -> str:
        return f"World size {self.layout.world_size}, in {len(self.plans)} sub-models"

    @property
    def details(self) -> list[str]:
        models = self.placement.config.models
        return [*map(self._model_line, models), *map(self._boundary_line, self._boundaries)]

    @property
    def memory_mb(self) -> int:
        config = self.placement.config
        blocks = (config.local_models(config.ranks(owner).start) for owner in config.owners)
        return max(sum(self.plans[model.name].memory_mb for model in block) for block in blocks)

    @property
    def _boundaries(self) -> list[Edge]:
        return [edge for edge in self.placement.edges if edge.is_boundary]

    def _model_line(self, model: SubModel) -> str:
        config, layout = self.placement.config, self.placement.layouts[model.name]
        facts = [f"ranks {summary.shorten(layout.ranks)}", summary.headline(layout).split(": ")[1]]
        if size := self.micro_batch_sizes[model.name]:
            facts.append(f"micro-batch size {size}")
        marks = {
            f"shared with {model.shares}": model.shares,
            "main_dp": model is config.main,
            "forward_only": model.forward_only,
        }
        facts += [mark for mark, applies in marks.items() if applies]
        return f"Sub-model {model.name}: {'; '.join(facts)}"

    def _boundary_line(self, edge: Edge) -> str:
        ends = (
            f"ranks {summary.shorten(sorted(end.ranks))} (DP {end.dp}, CP {end.cp}, TP {end.tp})"
            for end in map(self.placement.side, edge)
        )
        back = "gradients return" if self._returns(edge) else "no gradients"
        return f"Boundary {edge.source.model} -> {edge.target.model}: {' to '.join(ends)}; {back}"

    def _returns(self, edge: Edge) -> bool:
        return not self.placement.config.named(edge.source.model).forward_only

    def as_json(self) -> dict[str, Any]:
        def end(stage: Stage) -> dict[str, Any]:
            return {"name": stage.model, **vars(self.placement.side(stage))}

        return {
            "world_size": self.layout.world_size,
            "notes": self.notes,
            "sub_models": {
                name: {"micro_batch_size": self.micro_batch_sizes[name], **plan.as_json()}
                for name, plan in self.plans.items()
            },
            "boundaries": [
                {"from": end(edge.source), "to": end(edge.target), "gradients": self._returns(edge)}
                for edge in self._boundaries
            ],
        }


def build(config: Config, args: Namespace, passed_over: list[str]) -> DistPlan:
    placement = Placement.of(config, args.world_size, vars(args))
    plans, sizes, size = {}, {}, args.micro_batch_size
    for model in config.models:
        sizes[model.name] = Batches.of(placement, size).cuts[model.name].share if size else None
        own = vars(args) | model.args | {"micro_batch_size": sizes[model.name]}
        with model.blamed():
            layout = placement.layouts[model.name]
            plan = plan_model.build(Namespace(**own), passed_over, layout, model.hccl)
        plans[model.name] = plan
    rows = [
        replace(row, name=f"{name}/{row.name}") for name, plan in plans.items() for row in plan.rows
    ]
    notes = list(dict.fromkeys(note for plan in plans.values() for note in plan.notes))
    notes.append("The memory leaves out the boundaries' buffers and each sub-model's world group.")
    whole = Layout(args.world_size)
    return DistPlan(whole, args.devices_per_node, rows, notes, placement, plans, sizes)
