"""Exact resumes from the `fsdp_dtensor` format, with torch's Adam and in any precision."""

from collections.abc import Iterable
from typing import Any

import torch

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import index
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.sharded_optimizer import gathering, loss_scale, zero
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer"
_MEGATRON_FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp.MegatronFSDP"


@PATCHES.wrap(
    f"{_DISTRIBUTED}.sharded_param_state_fsdp_dtensor",
    reason="FSDP lacks the loss scale, and makes state by a step that passes over empty shards.",
)
def complete_state(
    original: Call, self: Any, is_loading: bool = False, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    for param in self.get_parameters():
        if not self.optimizer.state[param]:
            moments = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[param] = {"step": torch.tensor(0.0), **moments}
    state: dict[str, Any] = original(self, False, *args, **kwargs)  # as if not loading
    return state | loss_scale.entry(self.grad_scaler)


@PATCHES.wrap(f"{_DISTRIBUTED}.load_state_dict", reason="FSDP resets the loss scale on a load.")
def restore_loss_scale(
    original: Call, self: Any, state_dict: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    loss_scale.restore(self.grad_scaler, state_dict)
    original(self, state_dict, *args, **kwargs)


@PATCHES.wrap(
    f"{_DISTRIBUTED}._copy_model_params_to_main_params",
    reason="A load without the optimizer raises, though FSDP has filled the main weights.",
)
def skip_copy_under_fsdp(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    """Between passes, the model's parameters are the optimizer's own."""
    if not gathering.is_fsdp(self):
        original(self, *args, **kwargs)


_BARE = "`--skip-train` leaves out FSDP, without which a model cannot load FSDP's format."


@PATCHES.wrap("megatron.training.training.get_model", reason=_BARE)
@PATCHES.wrap(
    "megatron.training.models.dist_utils.unimodal_build_distributed_models",
    reason=_BARE,
    since="0.18",
)
def sharded_for_evaluation(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    call.arguments["wrap_with_ddp"] |= settings.get().skip_train
    return original(*call.args, **call.kwargs)


_HALVED = "Checkpoints name weights through the wrapper that only half-precision models have."


def _own_name(fsdp: Any, name: str) -> str:
    is_bare = not hasattr(fsdp.module, "module")
    return name.removeprefix("module.") if is_bare and name.startswith("module.module.") else name


@PATCHES.wrap(f"{_MEGATRON_FSDP}.get_parameter", reason=_HALVED)
def find_in_any_precision(original: Call, self: Any, target: str, *args: Any, **kwargs: Any) -> Any:
    return original(self, _own_name(self, target), *args, **kwargs)


@PATCHES.wrap(f"{_MEGATRON_FSDP}.load_state_dict", reason=_HALVED)
def load_in_any_precision(
    original: Call, self: Any, state_dict: Any, *args: Any, **options: Any
) -> Any:
    return original(self, {_own_name(self, k): v for k, v in state_dict.items()}, *args, **options)


@PATCHES.wrap(
    "megatron.training.checkpointing.get_rng_state",
    reason="When loading, every TP rank asks for the RNG states of the first.",
)
def key_rng_by_tp_rank(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core import parallel_state

    rng_states = original(*args, **kwargs)
    if not isinstance(rng_states, dict):
        return rng_states
    (own,) = rng_states.values()
    return {f"(0, {parallel_state.get_tensor_model_parallel_rank()})": own}  # there is no PP


@PATCHES.wrap(
    "torch.distributed.checkpoint.load_state_dict",
    reason="A job asks for RNG states, or a loss scale, that the one before did not save.",
    when=zero.is_on,
    aliases=False,
)
def ask_for_what_was_saved(original: Call, *args: Any, **kwargs: Any) -> None:
    """Ranks without saved RNG states keep the ones they have, and all are reseeded afterwards."""
    given = bind(original, args, kwargs).arguments
    template = given["state_dict"]
    if (contents := index.read(given["storage_reader"].path)) is None:
        return original(*args, **kwargs)  # which says so
    saved = contents.objects.union(contents.shapes)
    if isinstance(template.get("optimizer"), dict):
        _refuse_without_moments(saved)
        loss_scale.fit_request(template["optimizer"], saved)
    asked = template.get("rng_state") or {}
    last = {f"rng_state.{at}.{len(states) - 1}.torch_rng_state" for at, states in asked.items()}
    if last <= saved:
        return original(*args, **kwargs)
    del template["rng_state"]
    original(*args, **kwargs)
    template["rng_state"] = {at: [] for at in asked}


def _refuse_without_moments(saved: Iterable[str]) -> None:
    if not any(key.startswith("optimizer.") for key in saved):
        raise ConfigError(
            "the checkpoint holds no optimizer state. To go on without it, pass --no-load-optim."
        )
