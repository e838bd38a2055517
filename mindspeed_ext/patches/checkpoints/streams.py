"""Each rank's random streams. Megatron mostly saves one replica's for all."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import replacing, replica_streams
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release
from mindspeed_ext.patches.checkpoints.refusals import refuse_any
from mindspeed_ext.patches.checkpoints.saving import MODULE, destination
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()


def current() -> dict[str, Any]:
    """As Megatron lists them."""
    import numpy
    import torch
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    return {
        "random_rng_state": random.getstate(),
        "np_rng_state": numpy.random.get_state(),
        "torch_rng_state": torch.get_rng_state(),
        "cuda_rng_state": torch.cuda.get_rng_state(),
        "rng_tracker_states": get_cuda_rng_tracker().get_states(),
    }


def _own_file(folder: Path) -> Path | None:
    """None for a rank without replicas."""
    from megatron.core import parallel_state as mpu

    if not mpu.model_parallel_is_initialized():
        return None
    replicas = mpu.get_data_parallel_group(with_context_parallel=True)
    place = mpu.get_pipeline_model_parallel_rank(), mpu.get_tensor_model_parallel_rank()
    return replica_streams.path(folder, *place, replicas.rank()) if replicas.size() > 1 else None


@PATCHES.wrap(
    f"{MODULE}.save_checkpoint",
    reason="It keeps one replica's random streams, and batches of unequal length part them.",
    order=-2,
)
def save_own(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    flags, folder = settings.get(), destination(bind(original, args, kwargs).arguments)
    file = folder and not flags.no_save_rng and _own_file(folder)
    if file and not (release.at_least("0.21") and flags.ckpt_format == "torch_dist"):
        states = current()
        if all(map(torch.is_tensor, states["rng_tracker_states"].values())):  # not in CUDA graphs
            replica_streams.write(Path(replacing.redirect(file)), states)
    return original(*args, **kwargs)


def restore_own(folder: Path) -> None:
    """On every rank. Where there is no file, what Megatron restored stays."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    from mindspeed_ext.checkpoints import streams

    file, record, fault = _own_file(folder), None, None
    try:
        if file and file.parent.exists():
            record = replica_streams.read(file)
    except ConfigError as error:
        fault = str(error)
    refuse_any(fault)
    if record:
        get_cuda_rng_tracker().set_states(streams.restore(**record))
