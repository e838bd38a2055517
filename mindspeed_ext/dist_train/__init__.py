"""`--dist-train`: each sub-model with its own layout. Importing this needs no torch."""

from mindspeed_ext.dist_train.checkpoints import loading, saving
from mindspeed_ext.dist_train.output import Output
from mindspeed_ext.dist_train.samples import get_samples
from mindspeed_ext.dist_train.state import (
    get_checkpoint_folder,
    get_dist_model_config,
    get_inputs,
    get_local_names,
    get_micro_batch_size,
    get_num_microbatches,
    get_subworld_group,
    is_forward_only_model,
    is_in_subworld,
    is_pipeline_first_stage,
    is_pipeline_last_stage,
    use,
)

__all__ = [
    "Output",
    "get_checkpoint_folder",
    "get_dist_model_config",
    "get_inputs",
    "get_local_names",
    "get_micro_batch_size",
    "get_num_microbatches",
    "get_samples",
    "get_subworld_group",
    "is_forward_only_model",
    "is_in_subworld",
    "is_pipeline_first_stage",
    "is_pipeline_last_stage",
    "loading",
    "saving",
    "use",
]
