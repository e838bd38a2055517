"""Turn the replica count into Megatron's optimizer instances, where this release can serve them."""

from argparse import Namespace

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.high_availability import flags
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.patches.sharded_optimizer import offload


def prepare(args: Namespace) -> None:
    flags.check_job(args)
    _check_optimizer(args)
    args.optimizer_replica_num = flags.count_replicas(args)
    layout = state.layout_for(vars(args), args.world_size)
    if layout is None:
        raise ConfigError(f"{flags.FLAG} does not support encoder pipelines or GTP.")
    flags.check_layout(layout, args.optimizer_replica_num)
    if not args.use_distributed_optimizer:  # every DP rank holds all of the state
        return
    own_groups = args.num_experts and (layout.ep > 1 or layout.etp != layout.tp)
    if own_groups and not release.has(changes.EXPERT_OPTIMIZER_INSTANCES):
        raise ConfigError(
            f"{flags.FLAG} with --use-distributed-optimizer and EP, or an expert TP unlike TP, "
            f"needs megatron-core 0.16: {release.version()} cannot replicate the experts' state."
        )
    args.num_distributed_optimizer_instances = args.optimizer_replica_num
    state.layout_for(vars(args), args.world_size)  # refuses rank orders that instances cannot have


def _check_optimizer(args: Namespace) -> None:
    if args.optimizer_cpu_offload and not offload.is_ours():
        raise ConfigError(
            f"{flags.FLAG} does not support --optimizer-cpu-offload on Transformer Engine or apex."
        )
    if args.use_precision_aware_optimizer and not args.optimizer_cpu_offload:
        raise ConfigError(f"{flags.FLAG} does not support --use-precision-aware-optimizer.")
