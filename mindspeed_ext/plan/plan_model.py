"""Everything that `plan` shows, whatever the format."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from mindspeed_ext.hccl import buffers, keys
from mindspeed_ext.hccl.config import HcclConfig
from mindspeed_ext.hccl.names import INHERITS, LONE_GROUPS
from mindspeed_ext.hccl.traffic import communicating_groups
from mindspeed_ext.process_groups import flags, summary
from mindspeed_ext.process_groups.grid import Family
from mindspeed_ext.process_groups.layout import Layout


@dataclass(frozen=True)
class Row:
    """One family of groups."""

    name: str
    family: Family
    crossing: int
    options: keys.Options
    buffer_mb: int
    memory_mb: int  # 0 for a group that does not communicate

    @property
    def first_ranks(self) -> str:
        return summary.shorten(next(iter(self.family)))

    @property
    def crosses(self) -> str:
        words = {0: "no", len(self.family): "yes"}
        return words.get(self.crossing, f"{self.crossing} of {len(self.family)}")

    @property
    def other_options(self) -> str:
        """Those beyond the buffer size and the usual label."""
        usual = (keys.BUFFER, self.buffer_mb), (keys.LABEL, self.name.rpartition("/")[2])
        return " ".join(f"{k}={v}" for k, v in self.options.items() if (k, v) not in usual)


@dataclass(frozen=True)
class Plan:
    layout: Layout
    devices_per_node: int
    rows: list[Row]
    notes: list[str]

    @property
    def headline(self) -> str:
        return summary.headline(self.layout)

    @property
    def details(self) -> list[str]:
        """Lines to go under the headline."""
        return []

    @property
    def nodes(self) -> int:
        return -(-self.layout.world_size // self.devices_per_node)

    @property
    def memory_mb(self) -> int:
        """On rank 0, which belongs to a group of every family."""
        return sum(row.memory_mb for row in self.rows)

    def as_json(self) -> dict[str, Any]:
        rows = {name: [r for r in self.rows if r.name == name] for name in self.layout.families}
        return {
            "world_size": self.layout.world_size,
            "devices_per_node": self.devices_per_node,
            "groups": {name: self.layout.groups(name) for name in rows},
            "crosses_nodes": {name: any(r.crossing for r in rows[name]) for name in rows},
            "hccl": {name: rows[name][0].options for name in rows},
            "buffer_mb": {name: sum(r.memory_mb for r in rows[name]) for name in rows},
            "buffer_mb_per_rank": self.memory_mb,
            "notes": self.notes,
        }


def build(
    args: Namespace,
    passed_over: list[str],
    layout: Layout | None = None,
    own_options: dict[str, Any] | None = None,
) -> Plan:
    """A sub-model brings its own layout and options."""
    layout = layout or flags.layout_from(vars(args), args.world_size)
    flags.check_job(layout, args)
    config = HcclConfig.from_args(args).sized_for(layout)
    for name, own in (own_options or {}).items():
        config = config.with_options(name, own)
    options = {name: config.hccl(name) for name in layout.families}
    memory = buffers.memory_mb(layout, options, communicating_groups(layout, config.job))
    rows = [
        Row(
            name,
            family,
            family.crossing(args.devices_per_node),
            options[name],
            buffers.size_mb(options[name]),
            taken,
        )
        for name, families in layout.families.items()
        for family, taken in zip(families, memory[name], strict=True)
    ]
    notes = _notes(layout, config) + _launch_line_notes(args, passed_over)
    return Plan(layout, args.devices_per_node, rows, notes)


def _notes(layout: Layout, config: HcclConfig) -> list[str]:
    notes = flags.notes(layout) + config.notes({*layout.families, *LONE_GROUPS, *INHERITS}, "npu")
    if config.job.num_experts and not config.job.moe_token_dispatcher_type:
        notes.append(
            "The default of --moe-token-dispatcher-type depends on the Megatron release, "
            "so the groups of both dispatchers are counted."
        )
    return notes


def _launch_line_notes(args: Namespace, passed_over: list[str]) -> list[str]:
    notes = []
    per_node = min(args.devices_per_node, args.world_size)
    if (args.nproc_per_node or "").isdecimal() and args.nproc_per_node != str(per_node):
        notes.append(
            f"The launch line starts {args.nproc_per_node} ranks on a node, but this plan puts "
            f"{per_node} there. Check --devices-per-node and --world-size."
        )
    if variables := [word for word in passed_over if word.startswith("$")]:
        notes.append(f"Not expanded, so any flags in them are missing: {', '.join(variables)}.")
    if unknown := [word.partition("=")[0] for word in passed_over if word.startswith("--hccl")]:
        notes.append(f"Passed over, as not among our HCCL flags: {', '.join(unknown)}.")
    return notes
