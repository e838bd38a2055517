"""Megatron's training loop: its batches, its log and its checkpoints."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.dist_train import checkpoints, state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.dist_train.groups import swapped
from mindspeed_ext.patches.dist_train.optimizer import total
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
_TRAINING = "megatron.training.training"
_SAMPLER = "data_samplers.MegatronPretrainingRandomSampler.__iter__"


@PATCHES.wrap(
    "megatron.training.config.container.PretrainConfigContainer.get_model_world_size",
    reason="Batch sizes follow from the sub-model's ranks, not from the job's.",
    since="0.21",
    when=state.is_on,
)
def model_world_size(original: Callable[..., Any], self: Any) -> int:
    return state.get_dist_model_config().world_size


@PATCHES.wrap(
    f"megatron.training.datasets.{_SAMPLER}",
    reason="Its order depends on the DP size, which would part samples from their images.",
    since="0.16",
)
def one_order(original: Callable[..., Any], self: Any) -> Iterator[list[int]]:
    size, replica = self.micro_batch_size, self.data_parallel_rank
    whole = object.__new__(type(self))
    vars(whole).update(vars(self), data_parallel_rank=0, data_parallel_size=1)
    whole.micro_batch_size = self.micro_batch_times_data_parallel_size
    for batch in original(whole):
        self.consumed_samples = whole.consumed_samples
        yield batch[replica * size : (replica + 1) * size]


@PATCHES.wrap(
    f"{_TRAINING}.build_pretraining_data_loader",
    reason="The same, for the sampler that this release keeps in `megatron.legacy`.",
    until="0.16",
    aliases=False,
)
def one_order_in_legacy(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loader = original(*args, **kwargs)
    if loader is not None and settings.get().dataloader_type == "cyclic":
        stock = type(loader.batch_sampler)
        methods = {"__iter__": lambda self: one_order(stock.__iter__, self)}
        loader.batch_sampler.__class__ = type(stock.__name__, (stock,), methods)
    return loader


@PATCHES.wrap(f"{_TRAINING}.evaluate", reason="It would run the schedule on the last rank alone.")
def evaluate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if bind(original, args, kwargs).arguments["process_non_loss_data_func"] is not None:
        raise ConfigError("--dist-train does not support process_non_loss_data_func.")
    return original(*args, **kwargs)


@PATCHES.wrap(f"{_TRAINING}.training_log", reason="A frozen sub-model has no learning rate.")
def training_log(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    call.arguments["learning_rate"] = call.arguments["learning_rate"] or 0.0
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(f"{_TRAINING}.calc_params_l2_norm", reason="The logged norm is the whole model's.")
def parameter_norm(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with state.alone():
        norm = original(*args, **kwargs)
    return total(state.require_session(), norm**2, None) ** 0.5 if isinstance(norm, float) else norm


@PATCHES.wrap(
    "megatron.training.checkpointing.save_checkpoint",
    reason="Each sub-model saves on its own; the iteration counts once all have finished.",
)
def save(original: Callable[..., Any], iteration: int, *args: Any, **kwargs: Any) -> Any:
    here, flags = state.require_session(), settings.get()
    with (
        checkpoints.saving(os.path.dirname(flags.save), iteration),
        swapped(flags, world_size=len(here.ranks)),
    ):
        return original(iteration, *args, **kwargs)


@PATCHES.wrap(
    "megatron.training.checkpointing.load_checkpoint", reason="Each sub-model loads on its own."
)
def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    here, flags = state.require_session(), settings.get()
    sharded = flags.use_distributed_optimizer and not here.model.forward_only
    own = swapped(flags, world_size=len(here.ranks), use_distributed_optimizer=sharded)
    try:
        with state.alone(), own:
            return original(*args, **kwargs)
    except SystemExit as stop:
        if stop.code:
            raise
        # Megatron gives up with status 0, which would leave the other sub-models running.
        raise here.model.error(f"cannot load {flags.load}; see its log") from stop


@PATCHES.wrap(
    "megatron.training.checkpointing.read_metadata",
    reason="A sub-model's own record may be ahead, and some loading reads it despite --ckpt-step.",
)
def finished_iteration(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    iteration = settings.get().ckpt_step
    return (iteration, False) if iteration else original(*args, **kwargs)


@PATCHES.wrap(
    "megatron.training.initialize._set_random_seed",
    reason="Sub-models of one shape would start from the same weights, and drop alike.",
)
def own_seed(original: Callable[..., Any], seed_: int, *args: Any, **kwargs: Any) -> Any:
    offset = 100_000 * state.require_session().model.model_index
    return original(seed_ + offset if seed_ and seed_ > 0 else seed_, *args, **kwargs)


@PATCHES.wrap(
    "megatron.core.datasets.blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder.build",
    reason="It cuts samples by sequence length, and only rank 0 writes their index.",
)
def one_sequence_length(original: Callable[..., Any], self: Any) -> Any:
    config = state.require_config()
    if len({model.args.get("seq_length") for model in config.models}) > 1:
        raise ConfigError(
            f"{config.path}: sub-models that read Megatron's datasets need the same seq_length, "
            "or their samples differ. Set --seq-length alone."
        )
    return original(self)
