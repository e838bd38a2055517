"""The flags, and the replicas that they ask for."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups.divisibility import require_divisible
from mindspeed_ext.process_groups.layout import Layout

FLAG = "--enable-high-availability"
DEFAULT_REPLICAS = 2


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("mindspeed_ext: high availability")
    group.add_argument(
        FLAG,
        action="store_true",
        help="When a rank dies, the others save the last finished step, and a restart resumes it.",
    )
    group.add_argument(
        "--optimizer-replica-num",
        type=int,
        help="How many ranks hold each piece of optimizer state. By default, "
        f"--num-distributed-optimizer-instances if that is above 1, else {DEFAULT_REPLICAS}.",
    )
    group.add_argument(
        "--distributed-optimizer-no-replica",
        action="store_true",
        help=f"MindSpeed's way to ask for one replica, which {FLAG} refuses.",
    )


def count(values: Mapping[str, Any]) -> int:
    instances = values.get("num_distributed_optimizer_instances") or 1
    return int(values.get("optimizer_replica_num") or max(instances, DEFAULT_REPLICAS))


def keep_as_instances(args: Namespace) -> None:
    """Without the distributed optimizer, every DP rank holds all of the state anyway."""
    if args.use_distributed_optimizer or args.zero_stage:
        args.num_distributed_optimizer_instances = count(vars(args))


def check_layout(layout: Layout, replicas: int) -> None:
    for name, size, world_unit in (
        ("DP x CP size", layout.dp * layout.cp, layout.tp * layout.pp),
        ("expert DP size", layout.edp, layout.etp * layout.ep * layout.pp),
    ):
        if size < replicas:
            raise ConfigError(
                f"{FLAG} has too few replicas: the {name} is {size}, and --optimizer-replica-num "
                f"is {replicas}. This layout needs at least {world_unit * replicas} ranks."
            )
        require_divisible(name, size, {"--optimizer-replica-num": replicas})
