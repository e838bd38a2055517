"""What a job's flags say about the size of its messages."""

from argparse import Namespace
from dataclasses import dataclass, fields
from math import isfinite
from numbers import Real

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.megatron_flags import DEFAULTS
from mindspeed_ext.utils.flags import flag


@dataclass(frozen=True)
class JobShape:
    """Megatron's settings, under their names and with their defaults. 0 stands for "not given".

    `mindspeed-ext plan` takes a flag for each field.
    """

    seq_length: int = 0
    micro_batch_size: int = 0
    hidden_size: int = 0
    num_layers: int = 0
    ffn_hidden_size: int = 0
    num_attention_heads: int = 0
    group_query_attention: bool = False
    num_query_groups: int = 0
    kv_channels: int = 0
    swiglu: bool = False
    vocab_size: int = 0
    padded_vocab_size: int = 0
    make_vocab_size_divisible_by: int = DEFAULTS["make_vocab_size_divisible_by"]
    max_position_embeddings: int = 0
    untie_embeddings_and_output_weights: bool = False
    mtp_num_layers: int = 0
    bf16: bool = False
    fp16: bool = False
    fp32_residual_connection: bool = False
    sequence_parallel: bool = False
    create_attention_mask_in_dataloader: bool = DEFAULTS["create_attention_mask_in_dataloader"]
    reset_attention_mask: bool = False
    use_distributed_optimizer: bool = False
    num_layers_per_virtual_pipeline_stage: int = 0
    num_virtual_stages_per_pipeline_rank: int = 0
    pipeline_model_parallel_layout: str = ""
    decoder_first_pipeline_num_layers: int = 0
    decoder_last_pipeline_num_layers: int = 0
    num_experts: int = 0
    moe_router_topk: int = DEFAULTS["moe_router_topk"]
    moe_router_dtype: str = ""
    moe_router_enable_expert_bias: bool = False
    moe_ffn_hidden_size: int = 0
    moe_shared_expert_intermediate_size: int = 0
    moe_token_dispatcher_type: str = ""  # its default differs between releases
    moe_expert_capacity_factor: float = 0.0
    log_params_norm: bool = False
    save: str = ""
    load: str = ""

    @classmethod
    def from_args(cls, args: Namespace) -> "JobShape":
        given = {field.name: getattr(args, field.name, None) for field in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})

    def check_shape(self) -> None:
        """Raise unless the job says enough to size its buffers."""
        needed = ("seq_length", "micro_batch_size", "hidden_size")
        if missing := [flag(name) for name in needed if not getattr(self, name)]:
            raise ConfigError(f"--hccl-group-buffer-adaptive needs {', '.join(missing)}.")
        for field in fields(self):
            value = getattr(self, field.name)
            optional = field.name == "moe_expert_capacity_factor"  # negative turns it off
            number = isinstance(value, Real) and isfinite(value)
            if field.type in (int, float) and not (number and (optional or value >= 0)):
                raise ConfigError(f"{flag(field.name)} cannot be {value!r}.")

    @property
    def activation_bytes(self) -> int:
        return 2 if (self.bf16 or self.fp16) and not self.fp32_residual_connection else 4

    @property
    def query_width(self) -> int:
        return self.kv_channels * self.num_attention_heads or self.hidden_size

    @property
    def key_width(self) -> int:
        if self.group_query_attention and self.num_attention_heads:
            return self.query_width * (self.num_query_groups or 1) // self.num_attention_heads
        return self.query_width

    @property
    def qkv_width(self) -> int:
        return self.query_width + 2 * self.key_width

    @property
    def ffn_width(self) -> int:
        return self.ffn_hidden_size or 4 * self.hidden_size

    @property
    def fc1_width(self) -> int:
        return self.ffn_width * (2 if self.swiglu else 1)

    @property
    def interleaved(self) -> bool:
        """Whether the pipeline may have virtual stages."""
        return bool(
            self.num_layers_per_virtual_pipeline_stage
            or self.num_virtual_stages_per_pipeline_rank
            or self.pipeline_model_parallel_layout
        )

    def dispatches_by(self, *kinds: str) -> bool:
        """Whether the token dispatcher may be one of `kinds`."""
        return self.moe_token_dispatcher_type in ("", *kinds)
