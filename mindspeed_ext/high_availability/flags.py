"""The flags, and what they cannot be combined with."""

import os
from argparse import ArgumentParser, Namespace

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups.divisibility import require_divisible
from mindspeed_ext.process_groups.layout import Layout

FLAG = "--enable-high-availability"
DEFAULT_REPLICAS = 2
#: Flags by the reason that they are refused.
_REFUSED = {
    "a restart must restore all of the training state": (
        "finetune",
        "ckpt_step",
        "override_ckpt_iteration",
        "no_load_optim",
        "no_load_rng",
        "no_save_optim",
        "no_save_rng",
        "use_checkpoint_args",
    ),
    "the survivors could not save its state": (
        "dist_train",
        "use_megatron_fsdp",
        "use_custom_fsdp",
        "use_torch_fsdp2",
        "fp8",
        "fp4",
        "te_rng_tracker",
        "enable_cuda_graph",
        "external_cuda_graph",
        "optimizer_cuda_graph",
        "dataloader_save",
        "perform_rl_step",
        "freeze_all_layers",
        "moe_use_upcycling",
    ),
    "a restart could not tell which checkpoint is the newest": (
        "async_save",
        "non_persistent_ckpt_type",
    ),
    "both would act on a failure": ("exit_signal_handler", "inprocess_restart"),
}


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


def count_replicas(args: Namespace) -> int:
    asked, instances = args.optimizer_replica_num, args.num_distributed_optimizer_instances
    if args.distributed_optimizer_no_replica or (asked is not None and asked < 2):
        given = "--distributed-optimizer-no-replica"
        given = (
            given if args.distributed_optimizer_no_replica else f"--optimizer-replica-num {asked}"
        )
        raise ConfigError(
            f"{FLAG} needs at least 2 replicas, and {given} leaves no copy of a dead rank's state."
        )
    if instances > 1 and asked not in (None, instances):
        raise ConfigError(
            f"--optimizer-replica-num {asked} and --num-distributed-optimizer-instances "
            f"{instances} count the same thing. Give one of them."
        )
    return int(asked or (instances if instances > 1 else DEFAULT_REPLICAS))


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


def check_job(args: Namespace) -> None:
    flag = vars(args).get
    for reason, names in _REFUSED.items():
        for name in filter(flag, names):
            raise ConfigError(f"{FLAG} does not support --{name.replace('_', '-')}: {reason}.")
    if flag("cuda_graph_impl", "none") != "none":
        raise ConfigError(f"{FLAG} does not support --cuda-graph-impl {args.cuda_graph_impl}.")
    if args.optimizer not in ("adam", "sgd"):
        raise ConfigError(
            f"{FLAG} does not support --optimizer {args.optimizer}, only adam and sgd."
        )
    if not (args.save and args.load) or os.path.realpath(args.save) != os.path.realpath(args.load):
        raise ConfigError(
            f"{FLAG} needs --save and --load to name one folder, since a restart has the same "
            "command line. Give initial weights with --pretrained-checkpoint."
        )
    if "://" in args.save:
        raise ConfigError(f"{FLAG} needs --save on a file system, not {args.save}.")
