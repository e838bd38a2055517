"""What a controller asks of the processes that it drives."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mindspeed_ext import megatron_adaptor  # noqa: F401

# isort: split
from megatron.core import parallel_state

from mindspeed_ext import hf
from mindspeed_ext.dist_train import state as dist_train
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf.source import Location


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


class MegatronWorker:
    """A base for a framework's workers. It has no constructor, so it mixes with theirs."""

    tokenizer: Any
    hf_config: Any
    tf_config: hf.ModelConfig
    share_embeddings_and_output_weights: bool

    def get_megatron_global_info(self) -> GlobalInfo:
        return global_info()

    def get_megatron_rank_info(self) -> RankInfo:
        return rank_info()

    def init_configs(
        self,
        model_path: Location,
        dtype: Any,
        *,
        tokenizer: Any = None,
        override_model_config: Mapping[str, Any] | None = None,
        override_transformer_config: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """Set the four attributes above, or on failure none. Make the process groups first.

        `tokenizer` is one, or its folder or name; by default, the model's.
        """
        if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
            tokenizer = hf.load_tokenizer(tokenizer or model_path, trust_remote_code)
        config = hf.load_config(
            model_path,
            tokenizer=tokenizer,
            trust_remote_code=trust_remote_code,
            **(override_model_config or {}),
        )
        self.tf_config = hf.transformer_config(config, dtype, **(override_transformer_config or {}))
        self.tokenizer, self.hf_config = tokenizer, self.tf_config.hf_config
        self.share_embeddings_and_output_weights = self.hf_config.tie_word_embeddings


def _require_groups(caller: str) -> None:
    if not parallel_state.model_parallel_is_initialized():
        raise ConfigError(f"{caller} needs initialize_model_parallel to have been called.")


def _sub_model() -> str | None:
    return dist_train.get_dist_model_config().name if dist_train.is_on() else None
