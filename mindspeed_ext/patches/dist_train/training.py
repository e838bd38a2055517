"""Megatron's training loop: its seeds, its log and its checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.dist_train import state
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes
from mindspeed_ext.patches.dist_train import colocated
from mindspeed_ext.patches.dist_train.optimizer import total
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.attrs import swapped
from mindspeed_ext.utils.collectives import failing_together

PATCHES = PatchSet()
_TRAINING = "megatron.training.training"


@PATCHES.wrap(
    "megatron.training.config.container.PretrainConfigContainer.get_model_world_size",
    reason="Batch sizes follow from the sub-model's ranks, not from the job's.",
    since=changes.RUN_CONFIG,
    when=state.is_on,
)
def model_world_size(original: Call, self: Any) -> int:
    return state.get_dist_model_config().world_size


@PATCHES.wrap(f"{_TRAINING}.evaluate", reason="Non-loss data would run on the last rank alone.")
def evaluate(original: Call, *args: Any, **kwargs: Any) -> Any:
    if bind(original, args, kwargs).arguments["process_non_loss_data_func"] is not None:
        raise ConfigError("--dist-train does not support process_non_loss_data_func.")
    return original(*args, **kwargs)


@PATCHES.wrap(f"{_TRAINING}.training_log", reason="A frozen sub-model has no learning rate.")
def training_log(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    call.arguments["learning_rate"] = call.arguments["learning_rate"] or 0.0
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(f"{_TRAINING}.calc_params_l2_norm", reason="The logged norm is the whole model's.")
def parameter_norm(original: Call, *args: Any, **kwargs: Any) -> Any:
    session, given = state.require_session(), bind(original, args, kwargs).arguments
    with state.as_default_group():
        norm = original(*args, **kwargs)
        if not isinstance(norm, float):
            return norm
        squared = norm**2
        for name, other in session.colocated_models.items():
            with state.use(name):
                own = colocated.without_groups(given) | {"model": other.model}
                squared += original(**own) ** 2
    return total(session, squared, None) ** 0.5


@contextmanager
def loading_in_own_group() -> Iterator[None]:
    """Each sub-model loads as if it were the whole job, and all stop if one refuses."""
    if not state.is_running():
        yield
        return
    session, flags = state.require_session(), settings.get()
    sharded = flags.use_distributed_optimizer and not session.model.forward_only
    own = swapped(flags, world_size=len(session.ranks), use_distributed_optimizer=sharded)
    with failing_together(passing_on=True), state.as_default_group(), own:
        yield


@PATCHES.wrap(
    "megatron.training.initialize._set_random_seed",
    reason="Sub-models of one shape would start from the same weights, and drop alike.",
)
def own_seed(original: Call, *args: Any, **kwargs: Any) -> None:
    given = bind(original, args, kwargs).arguments
    seed = given["seed_"]
    for model in state.require_session().local_models:
        own = colocated.without_groups(given) if model.shares else given
        offset = 100_000 * model.model_index
        with state.use(model.name):
            original(**own | {"seed_": seed + offset if seed and seed > 0 else seed})


@PATCHES.wrap(
    "megatron.core.datasets.blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder.build",
    reason="Megatron cuts samples by sequence length, and only rank 0 writes their index.",
)
def one_sequence_length(original: Call, self: Any, *args: Any, **kwargs: Any) -> Any:
    config = state.require_config()
    if len({model.args.get("seq_length") for model in config.models}) > 1:
        raise ConfigError(
            f"{config.path}: sub-models that read Megatron's datasets need the same seq_length, "
            "or their samples differ. Set --seq-length alone."
        )
    return original(self, *args, **kwargs)
