"""A plan as one self-contained page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from mindspeed_ext.plan.plan_model import Plan, Row


def render(plan: Plan) -> str:
    environment = Environment(
        loader=PackageLoader("mindspeed_ext.plan", ""), autoescape=True, undefined=StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    data = {
        "world": plan.layout.world_size,
        "perNode": plan.devices_per_node,
        "families": [_family(row) for row in plan.rows],
    }
    return environment.get_template("plan.html.j2").render(plan=plan, data=data)


def _family(row: Row) -> dict[str, object]:
    """Starts and patterns, which the page expands itself."""
    return {
        "name": row.name,
        "starts": list(row.family.starts),
        "patterns": [list(pattern) for pattern in row.family.patterns],
        "options": row.options,
    }
