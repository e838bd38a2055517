"""`--dist-train`: each sub-model on its own ranks. Importing this needs no torch."""

from mindspeed_ext.dist_train.checkpoints import loading, saving
from mindspeed_ext.dist_train.output import Output
from mindspeed_ext.dist_train.state import (
    get_dist_model_config,
    get_inputs,
    get_micro_batch_size,
    get_subworld_group,
    is_forward_only_model,
    is_in_subworld,
    is_pipeline_first_stage,
    is_pipeline_last_stage,
)

__all__ = [
    "Output",
    "get_dist_model_config",
    "get_inputs",
    "get_micro_batch_size",
    "get_subworld_group",
    "is_forward_only_model",
    "is_in_subworld",
    "is_pipeline_first_stage",
    "is_pipeline_last_stage",
    "loading",
    "saving",
]
