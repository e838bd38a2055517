"""A plan as a table for the terminal."""

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Column, Table

from mindspeed_ext.plan.plan_model import Plan

_PIPED_WIDTH = 200


def show(plan: Plan) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(plan.headline, *plan.details, sep="\n")
    console.print(f"Nodes: {plan.nodes}, with {plan.devices_per_node} devices each\n")
    console.print(_table(plan))
    console.print()
    for options, names in _groups_by_options(plan).items():
        console.print(f"{', '.join(names)}: {options}")
    console.print(
        f"Buffer memory per rank: {plan.memory_mb} MB "
        "(computed: twice the buffer of each group that communicates)"
    )
    for note in plan.notes:
        console.print(f"Note: {note}")


def _table(plan: Plan) -> Table:
    columns: dict[str, JustifyMethod] = {
        "group": "left",
        "count x size": "right",
        "first group": "left",
        "crosses nodes": "left",
        "buffer MB": "right",
        "memory MB": "right",
    }
    table = Table(
        *(Column(title, justify=side, overflow="fold") for title, side in columns.items()),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in plan.rows:
        table.add_row(
            row.name,
            f"{len(row.family)} x {row.family.size}",
            row.first_ranks,
            row.crosses,
            str(row.buffer_mb),
            str(row.memory_mb or "-"),
            style=None if row.memory_mb else "dim",
        )
    return table


def _groups_by_options(plan: Plan) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, options in {row.name: row.other_options for row in plan.rows}.items():
        if options:
            groups.setdefault(options, []).append(name)
    return groups
