"""`mindspeed-ext plan`: a job's groups, options and buffers, without torch or Megatron."""

import json
from pathlib import Path

from mindspeed_ext.cli import plan_args, plan_dist_train, plan_model
from mindspeed_ext.dist_train import flags as dist_train
from mindspeed_ext.errors import ConfigError


def main(argv: list[str]) -> int:
    args, passed_over = plan_args.parse(argv)
    if config := dist_train.read(args):
        plan: plan_model.Plan = plan_dist_train.build(config, args, passed_over)
    else:
        plan = plan_model.build(args, passed_over)
    if args.html is not None:
        from mindspeed_ext.cli import plan_html

        try:
            Path(args.html).write_text(plan_html.render(plan), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write {args.html}: {error.strerror}") from None
    if args.json:
        try:
            print(json.dumps(plan.as_json(), separators=(",", ":")))
        except BrokenPipeError:  # as under `| head`
            return 1
    else:
        from mindspeed_ext.cli import plan_table

        plan_table.show(plan)
    return 0
