"""Where in its data a loaded job goes on."""

from mindspeed_ext.dist_train import state
from mindspeed_ext.patches.checkpoints import locating
from mindspeed_ext.patches.checkpoints.context import Load, counters
from mindspeed_ext.utils.collectives import collective_error, from_all_ranks


def check_sample_order(load: Load) -> None:
    flags = load.flags
    trains = load.resumes and load.optimizer is not None and not flags.skip_train
    by_replica = flags.dataloader_type == "cyclic" and flags.data_sharding and not state.is_on()
    if trains and by_replica and (change := load.changes({"DP": "data_parallel_size"})):
        raise collective_error(
            f"{change}, and the order of --dataloader-type cyclic depends on it. To go on in a "
            "new order, which may repeat samples of this epoch, pass --no-data-sharding."
        )


def apply_override(load: Load) -> None:
    """Megatron forgets `--override-ckpt-iteration` as it reads `distrib_optim.pt`."""
    iteration = load.option("override_ckpt_iteration")
    if iteration is not None and load.sets_progress:
        load.iteration = iteration
        counters().consumed_train_samples = iteration * load.flags.global_batch_size


def require_agreement(load: Load) -> None:
    """On every rank. Sub-models that share a rank load in turn, and its owner speaks for all."""
    if not load.sets_progress:
        return
    own = state.require_session().progress if state.is_running() else {}
    own[locating.own_name()] = load.iteration, counters().consumed_train_samples
    first_with: dict[tuple[int, int], str] = {}
    for rank, theirs in enumerate(from_all_ranks(own)):
        for name, place in theirs.items():
            first_with.setdefault(place, f"'{name}' on rank {rank}" if name else f"rank {rank}")
    if len(first_with) > 1:
        places = (
            f"{who} is at iteration {i} after {n} samples" for (i, n), who in first_with.items()
        )
        raise collective_error(f"the checkpoint is not of one run: {', and '.join(places)}")
