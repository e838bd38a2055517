"""`mindspeed-ext plan`: a job's groups, options and buffers, without torch or Megatron."""

import json
from argparse import Namespace
from pathlib import Path

from mindspeed_ext.cli import plan_args, plan_auto, plan_dist_train, plan_model
from mindspeed_ext.dist_train import flags as dist_train
from mindspeed_ext.errors import ConfigError


def main(argv: list[str]) -> int:
    args, passed_over = plan_args.parse(argv)
    plan = _build(args, passed_over)
    if args.html is not None:
        from mindspeed_ext.cli import plan_html

        _write(args.html, plan_html.render(plan))
    if args.json:
        try:
            print(json.dumps(plan.as_json(), separators=(",", ":")))
        except BrokenPipeError:  # as under `| head`
            return 1
    else:
        from mindspeed_ext.cli import plan_table

        plan_table.show(plan)
    return 0


def _build(args: Namespace, passed_over: list[str]) -> plan_model.Plan:
    if args.auto is None:
        plan_auto.refuse_strays(args)
        if config := dist_train.read(args):
            return plan_dist_train.build(config, args, passed_over)
        return plan_model.build(args, passed_over)
    from mindspeed_ext.cli import plan_forecast  # imports NumPy

    problem = plan_auto.problem(args)
    for path in filter(None, (args.write_config, args.html)):
        if Path(path).exists() and Path(path).samefile(args.auto):
            raise ConfigError(f"{path} is the file that --auto reads; write to another.")
    plan = plan_forecast.build(problem, args, passed_over)
    if args.write_config is not None:
        _write(args.write_config, plan.config_text)
    return plan


def _write(path: str, text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
