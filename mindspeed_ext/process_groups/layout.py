"""A job's process groups, from its sizes and rank order."""

from dataclasses import dataclass, field
from functools import cached_property
from math import lcm, prod

from mindspeed_ext.context_parallel.flags import HYBRID, RING, ULYSSES
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups.divisibility import require_divisible, require_positive
from mindspeed_ext.process_groups.grid import Family, Grid
from mindspeed_ext.process_groups.schemes import ContextScheme, TensorScheme

DEFAULT_ORDER = "tp-cp-ep-dp-pp"
WORLD = "default_group"  # what torch_npu's profiler and MindSpeed call the world group

_AXES = ("tp", "pp", "dp", "ep", "cp")  # Megatron appends omitted axes in this order
_DENSE_GROUPS = {
    "tp": ("tp",),
    "cp": ("cp",),
    "dp": ("dp",),
    "pp": ("pp",),
    "dp_cp": ("dp", "cp"),
    "mp": ("tp", "pp"),
    "tp_cp": ("tp", "cp"),
    "tp_dp": ("tp", "dp"),
    "tp_dp_cp": ("tp", "dp", "cp"),
}
_EXPERT_GROUPS = {
    "ep": ("ep",),
    "ep_tp": ("tp",),
    "ep_dp": ("dp",),
    "tp_ep_mp": ("tp", "ep"),
    "tp_ep_pp": ("tp", "ep", "pp"),
}


def parse_order(order: str, flag: str) -> list[str]:
    """The axes that `order` names, fastest first."""
    axes = str(order).lower().split("-")
    if not set(axes) <= set(_AXES) or len(set(axes)) < len(axes):
        raise ConfigError(
            f"{flag} {order!r} must join axes out of tp, cp, ep, dp and pp with '-', "
            "each at most once and the fastest first, as in ep-tp-dp-pp."
        )
    return axes


@dataclass(frozen=True)
class Layout:
    """Two grids over the same ranks: one for dense layers and one for experts.

    Building one checks it. `expert_tp` defaults to `tp`, `expert_order` to `order` and
    `expert_optimizer_instances` to `optimizer_instances`.
    """

    world_size: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    expert_tp: int | None = None
    order: str = DEFAULT_ORDER
    expert_order: str | None = None
    cp_levels: tuple[int, ...] = ()
    optimizer_instances: int = 1
    expert_optimizer_instances: int | None = None
    rank_offset: int = 0
    context: ContextScheme = field(default_factory=ContextScheme)
    tensor: TensorScheme = field(default_factory=TensorScheme)

    def __post_init__(self) -> None:
        self._check_positive()
        self._check_divisible()
        self._check_pipelines()
        self._check_instances()
        for kind in sorted(self.context.kinds):
            self.check_kind(kind)
        _ = self.extra_families  # which checks their sizes

    @property
    def etp(self) -> int:
        return self.tp if self.expert_tp is None else self.expert_tp

    @property
    def dp(self) -> int:
        return self.world_size // (self.tp * self.cp * self.pp)

    @property
    def edp(self) -> int:
        return self.world_size // (self.etp * self.ep * self.pp)

    @property
    def expert_instances(self) -> int:
        own = self.expert_optimizer_instances
        return self.optimizer_instances if own is None else own

    @property
    def attention_cp(self) -> int:
        """How many ranks share a sequence inside attention."""
        return self.cp * self.tensor.y

    @property
    def ranks(self) -> range:
        return range(self.rank_offset, self.rank_offset + self.world_size)

    @cached_property
    def dense(self) -> Grid:
        return self._grid(self.order, "order", tp=self.tp, cp=self.cp, dp=self.dp, pp=self.pp)

    @cached_property
    def stock_expert(self) -> Grid:
        """The expert grid that Megatron would choose."""
        return self._grid(self.order, "order", tp=self.etp, ep=self.ep, dp=self.edp, pp=self.pp)

    @cached_property
    def expert(self) -> Grid:
        if self.expert_order is None:
            return self.stock_expert
        return self._grid(self.expert_order, "--expert-parallel-order", **self.stock_expert.sizes)

    @cached_property
    def moves_experts(self) -> bool:
        """Whether `expert_order` changes which expert shard any rank holds."""
        return self._moves("tp") or self._moves("ep")

    @cached_property
    def ep_inside_tp(self) -> bool:
        """Whether EP varies faster than expert TP among the ranks of a `tp_ep_mp` group."""
        return min(self.ep, self.etp) > 1 and self.expert.stride("ep") < self.expert.stride("tp")

    @cached_property
    def families(self) -> dict[str, list[Family]]:
        """Every group by Megatron's name. Only `hcp` has several families, one for each level."""
        one = {WORLD: Family([self.rank_offset], [range(self.world_size)])}
        one |= {name: self.dense.along(*axes) for name, axes in _DENSE_GROUPS.items()}
        one |= {"embd": one["pp"].pick(0, -1), "pos_embd": one["pp"].pick(0)}
        one |= {name: self.expert.along(*axes) for name, axes in _EXPERT_GROUPS.items()}
        for name, instances in (
            ("dp_cp", self.optimizer_instances),
            ("ep_dp", self.expert_instances),
        ):
            if instances > 1:
                shards = one[name].size // instances
                one[f"intra_{name}"] = one[name].split(shards)
                one[f"inter_{name}"] = one[name].split(instances, stride=shards)
        one["intra_dist_opt_instance"] = self._instances(one["tp_ep_pp"])
        families = {name: [family] for name, family in (one | self.extra_families).items()}
        for level, size in enumerate(self.cp_levels):
            stride = prod(self.cp_levels[:level])
            families.setdefault("hcp", []).append(one["cp"].split(size, stride))
        return families

    @cached_property
    def extra_families(self) -> dict[str, Family]:
        """The groups that Megatron lacks, by MindSpeed's name, for the features that are on."""
        made = self.tensor.families(self.dense.along("tp"))
        if not self.tensor.xy:
            return made | self.context.families(self.dense.along("cp"), self.cp_levels)
        x, y = self.tensor.xy
        sizes: dict[str, int] = {}
        for axis, size in self.dense.sizes.items():
            sizes |= {"x": x, "y": y} if axis == "tp" else {axis: size}
        made["tp_y_cp"] = Grid(sizes, self.rank_offset).along("y", "cp")
        if self.context.overlap and self.context.has_ring and self.attention_cp > 1:
            made["tp_y_cp_overlap"] = made["tp_y_cp"]
        return made

    def check_kind(self, kind: str) -> None:
        """Raise unless an attention layer of `kind` can run on these groups."""
        context = self.context
        if self.tensor.xy and (kind not in (RING, ULYSSES) or context.window > 1):
            refused = "--cp-window-size" if context.window > 1 else f"--cp-comm-type {kind}"
            raise ConfigError(f"--tp-2d runs plain ring or Ulysses attention, not {refused}.")
        if min(self.tensor.y, self.cp) > 1 and self.dense.stride("cp") < self.dense.stride("tp"):
            raise ConfigError(f"--tp-2d with CP needs tp before cp, not the order {self.order}.")
        if context.window > 1 and kind in {RING, HYBRID} - context.kinds and self.cp > 1:
            raise ConfigError(
                f"the windows of --cp-window-size were not cut for cp_comm_type {kind}: "
                "pass cp_comm_type to configure() too."
            )

    def groups(self, name: str) -> list[list[int]]:
        """The rank lists of every group called `name`, in the order that Megatron makes them."""
        return [ranks for family in self.families[name] for ranks in family]

    def stock_expert_shard(self, rank: int) -> int:
        """The `tp_ep_pp` rank at which Megatron's own order keeps the shard that `rank` holds."""
        shard = Grid({axis: n for axis, n in self.stock_expert.sizes.items() if axis != "dp"})
        return sum(self.expert.coordinate(rank, axis) * shard.stride(axis) for axis in shard.sizes)

    def _instances(self, replicas: Family) -> Family:
        """The ranks of each distributed-optimizer instance: consecutive whole model replicas."""
        count = self.edp // self.expert_instances
        shifts = [start - self.rank_offset for start in replicas.starts[:count]]
        steps = sorted(shift + step for shift in shifts for step in replicas.patterns[0])
        return Family(replicas.starts[::count], [steps])

    def _grid(self, order: str, flag: str, /, **sizes: int) -> Grid:
        named = parse_order(order, flag)
        for axis, size in sizes.items():
            if size > 1 and axis not in named:
                raise ConfigError(f"{flag} {order!r} leaves out {axis}, whose size is {size}.")
        axes = [axis for axis in dict.fromkeys([*named, *_AXES]) if axis in sizes]
        return Grid({axis: sizes[axis] for axis in axes}, self.rank_offset)

    def _moves(self, axis: str) -> bool:
        ours, stock = self.expert, self.stock_expert
        return ours.sizes[axis] > 1 and ours.stride(axis) != stock.stride(axis)

    def _check_positive(self) -> None:
        sizes = {
            "world size": self.world_size,
            "TP": self.tp,
            "PP": self.pp,
            "CP": self.cp,
            "EP": self.ep,
            "expert TP": self.etp,
            "the number of optimizer instances": self.optimizer_instances,
            "the number of expert optimizer instances": self.expert_instances,
            "a hierarchical CP size": min(self.cp_levels, default=1),
        }
        for name, size in sizes.items():
            require_positive(name, size)

    def _check_divisible(self) -> None:
        dense = {"TP": self.tp, "CP": self.cp, "PP": self.pp}
        expert = {"expert TP": self.etp, "EP": self.ep, "PP": self.pp}
        unit = lcm(prod(dense.values()), prod(expert.values()))
        for factors in (dense, expert):
            require_divisible("world size", self.world_size, factors, unit)
        if self.cp_levels and prod(self.cp_levels) != self.cp:
            raise ConfigError(
                f"hierarchical CP sizes {' x '.join(map(str, self.cp_levels))} = "
                f"{prod(self.cp_levels)} must multiply to CP {self.cp}."
            )

    def _check_pipelines(self) -> None:
        dense, expert = self.dense.stride("pp"), self.expert.stride("pp")
        if self.pp == 1:
            return
        if dense != expert:
            raise ConfigError(
                f"dense and expert pipeline groups must match, but stages lie {dense} ranks apart "
                f"in order {self.order} and {expert} apart in the expert order "
                f"{self.expert_order or self.order}. The axes before pp must multiply to the same "
                "size in both; putting pp last always does that."
            )
        if not self.order.endswith("pp") and self.dp != self.edp:
            raise ConfigError(
                f"order {self.order} does not end in pp, so Megatron needs DP {self.dp} and "
                f"expert DP {self.edp} to be equal: TP {self.tp} x CP {self.cp} must equal "
                f"expert TP {self.etp} x EP {self.ep}."
            )

    def _check_instances(self) -> None:
        label = "optimizer instances"
        require_divisible("DP x CP size", self.dp * self.cp, {label: self.optimizer_instances})
        require_divisible("expert DP size", self.edp, {label: self.expert_instances})
        # Megatron reduces dense gradients between instances over the experts' inter_ep_dp group.
        if self.expert_instances > 1 and self._moves("dp"):
            raise ConfigError(
                f"with {self.expert_instances} {label}, --expert-parallel-order "
                f"{self.expert_order} must leave dp where order {self.order} has it."
            )
