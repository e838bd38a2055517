"""Each rank's RNG state. Megatron mostly saves one replica's for all."""

import zlib
from pathlib import Path
from typing import Any

import torch

from mindspeed_ext.checkpoints import replacing, replica_rng, rng_state
from mindspeed_ext.checkpoints.sources import Kind
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patches.checkpoints.context import SPLITS, Load
from mindspeed_ext.utils import rng
from mindspeed_ext.utils.collectives import failing_together
from mindspeed_ext.utils.log import say

_LAYOUT = {**SPLITS, "CP": "context_parallel_size", "world size": "world_size"}


def current() -> dict[str, Any]:
    """As Megatron lists them."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    return rng.get_states() | {"rng_tracker_states": get_cuda_rng_tracker().get_states()}


def _own_file(folder: Path) -> Path | None:
    """None for a rank without replicas."""
    from megatron.core import parallel_state as mpu

    if not mpu.model_parallel_is_initialized():
        return None
    replicas = mpu.get_data_parallel_group(with_context_parallel=True)
    place = mpu.get_pipeline_model_parallel_rank(), mpu.get_tensor_model_parallel_rank()
    return replica_rng.path(folder, *place, replicas.rank()) if replicas.size() > 1 else None


def save_own(folder: Path, form: str) -> None:
    """Megatron mostly keeps one replica's state, and batches of unequal length part them."""
    file = _own_file(folder)
    if file and not (release.has(changes.REPLICA_RNG_STATE) and form == "torch_dist"):
        states = current()
        if all(map(torch.is_tensor, states["rng_tracker_states"].values())):  # not in CUDA graphs
            replica_rng.write(Path(replacing.redirect(file)), states)


def trim_request(load: Load, template: dict[str, Any]) -> None:
    """Under another layout, `torch_dist` may have no state under this rank's key."""
    if load.changes(_LAYOUT):
        template.pop("rng_state", None)


def fit_saved_state(load: Load, saved: dict[str, Any]) -> None:
    """If the saved state cannot be restored, hand Megatron the present one to restore."""
    states = saved.get("rng_state")
    by_place = states if isinstance(states, dict) else {}  # as FSDP's format keeps them
    states = next(iter(by_place.values()), states)
    if load.changes(_LAYOUT):
        saved.pop("rerun_state_machine", None)
    if load.source.weights_only or not load.option("load_rng"):
        return
    if changes := load.changes(_LAYOUT | {"--seed": "seed"}):
        load.reseed_because = changes
    elif not states:
        load.reseed_because = "the checkpoint has none"
    elif states[0]["cuda_rng_state"].shape != torch.cuda.get_rng_state().shape:
        load.reseed_because = "the checkpoint is from another kind of device"
    else:
        load.restores_rng = True
        return
    present = [current()] * load.flags.data_parallel_size
    saved["rng_state"] = dict.fromkeys(by_place, present) or present


def restore_or_reseed(load: Load) -> None:
    """On every rank. New seeds depend on `--seed` and the iteration, so no step is replayed."""
    from megatron.training.initialize import _set_random_seed

    if load.reseed_because:
        seed = 1 + zlib.crc32(f"{load.flags.seed} {load.iteration}".encode()) // 2
        _set_random_seed(seed, load.flags.data_parallel_random_init)
        say(f"RNG states are reseeded, so dropout will differ: {load.reseed_because}.")
    elif load.restores_rng and load.source.kind is Kind.MEGATRON:
        _restore_own(load.source.folder)


def _restore_own(folder: Path) -> None:
    """Where there is no file, what Megatron restored stays."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    file = _own_file(folder)
    with failing_together():
        record = replica_rng.read(file) if file and file.parent.exists() else None
    if record:
        get_cuda_rng_tracker().set_states(rng_state.restore(**record))
