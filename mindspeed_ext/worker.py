"""What a controller asks of the processes that it drives."""

from dataclasses import dataclass

from mindspeed_ext import megatron_adaptor  # noqa: F401

# isort: split
from megatron.core import parallel_state

from mindspeed_ext.dist_train import state as dist_train
from mindspeed_ext.errors import ConfigError


@dataclass(frozen=True)
class GlobalInfo:
    """The parallel sizes; under `--dist-train`, those of this rank's sub-model."""

    tp_size: int
    dp_size: int
    pp_size: int
    cp_size: int
    ep_size: int
    sub_model: str | None = None


@dataclass(frozen=True)
class RankInfo:
    """This rank's place; under `--dist-train`, within its sub-model."""

    tp_rank: int
    dp_rank: int
    pp_rank: int
    cp_rank: int
    ep_rank: int
    sub_model: str | None = None


def global_info() -> GlobalInfo:
    _require_groups("global_info")
    return GlobalInfo(
        tp_size=parallel_state.get_tensor_model_parallel_world_size(),
        dp_size=parallel_state.get_data_parallel_world_size(),
        pp_size=parallel_state.get_pipeline_model_parallel_world_size(),
        cp_size=parallel_state.get_context_parallel_world_size(),
        ep_size=parallel_state.get_expert_model_parallel_world_size(),
        sub_model=_sub_model(),
    )


def rank_info() -> RankInfo:
    _require_groups("rank_info")
    return RankInfo(
        tp_rank=parallel_state.get_tensor_model_parallel_rank(),
        dp_rank=parallel_state.get_data_parallel_rank(),
        pp_rank=parallel_state.get_pipeline_model_parallel_rank(),
        cp_rank=parallel_state.get_context_parallel_rank(),
        ep_rank=parallel_state.get_expert_model_parallel_rank(),
        sub_model=_sub_model(),
    )


def _require_groups(caller: str) -> None:
    if not parallel_state.model_parallel_is_initialized():
        raise ConfigError(f"{caller} needs initialize_model_parallel to have been called.")


def _sub_model() -> str | None:
    return dist_train.get_dist_model_config().name if dist_train.is_on() else None
