"""`mindspeed-ext plan`: a job's groups, options and buffers, without torch or Megatron."""

import json
import os
from argparse import Namespace
from functools import partial
from pathlib import Path

from mindspeed_ext.dist_train import flags as dist_train
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.high_availability import flags as replicas
from mindspeed_ext.plan import plan_args, plan_auto, plan_dist_train, plan_model, plan_rules
from mindspeed_ext.utils.flags import flag


def main(argv: list[str]) -> int:
    args, passed_over = plan_args.parse(argv)
    _refuse_overwriting(args, passed_over)
    plan = _build(args, passed_over)
    if args.html is not None:
        from mindspeed_ext.plan import plan_html

        _write(args.html, plan_html.render(plan))
    if args.json:
        try:
            print(json.dumps(plan.as_json(), separators=(",", ":")))
        except BrokenPipeError:  # as under `| head`
            return 1
    else:
        from mindspeed_ext.plan import plan_table

        plan_table.show(plan)
    return 0


def _build(args: Namespace, passed_over: list[str]) -> plan_model.Plan:
    if args.auto is None:
        plan_auto.refuse_strays(args)
        config = dist_train.read(args)
        notes = plan_rules.check(args, config)
        if args.enable_high_availability:
            replicas.keep_as_instances(args)
        build = partial(plan_dist_train.build, config) if config else plan_model.build
        shown: plan_model.Plan = build(args, passed_over)
        shown.notes.extend(notes)
        return shown
    from mindspeed_ext.plan import plan_forecast  # imports NumPy

    plan = plan_forecast.build(plan_auto.problem(args), args, passed_over)
    plan.notes.extend(plan_rules.check(args, plan.placement.config))
    if args.write_config is not None:
        _write(args.write_config, plan.config_text)
    return plan


def _refuse_overwriting(args: Namespace, passed_over: list[str]) -> None:
    """Neither output may be a file that the launch line names for anything else."""
    named = {flag(name): getattr(args, name) for name in plan_args.INPUTS}
    taken = [(f"{owner} reads", path) for owner, path in named.items() if path]
    others = [*passed_over, *filter(None, [args.te_precision_config_file])]
    taken += [("the launch line names", word.split("=", 1)[-1]) for word in others]
    for name in plan_args.OUTPUTS:
        if output := getattr(args, name):
            for use, path in taken:
                if _same_file(output, path):
                    raise ConfigError(f"{output} is the file that {use}; write to another.")
            taken.append((f"{flag(name)} writes", output))


def _same_file(one: str, other: str) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _write(path: str, text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
