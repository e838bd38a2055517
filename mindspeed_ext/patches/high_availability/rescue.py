"""What a training rank records after each step, and what it writes when the job is ending."""

import time
import uuid
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import rng_state, tracker
from mindspeed_ext.high_availability import files
from mindspeed_ext.high_availability.guard import Guard
from mindspeed_ext.patches.checkpoints import rng_state as megatron_rng
from mindspeed_ext.patches.checkpoints.context import counters
from mindspeed_ext.patches.high_availability.model_state import ModelState
from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.utils.collectives import from_all_ranks

PROGRESS = "progress.pt"
COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
#: The flags that decide which part of the model a rank holds, and in what form.
MODEL_FLAGS = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    *("tp_2d", "tp_x", "tp_y", "use_nd_matmul", "nd1_dim1_size", "nd2_dim1_size"),
    "num_attention_heads",
    "untie_embeddings_and_output_weights",
    "optimizer",
    "optimizer_cpu_offload",
    "fp16",
    "bf16",
)
#: The further ones that decide whose RNG states a rank has.
RANK_FLAGS = (
    "world_size",
    "context_parallel_size",
    "optimizer_replica_num",
    "use_tp_pp_dp_mapping",
    "expert_parallel_order",
    "seed",
)
#: Those that a restart may change, and that then win over the saved loss scale.
SCALE_FLAGS = ("initial_loss_scale", "hysteresis")


def replica_peer_sets(count: int) -> list[list[int]]:
    """Each holds one rank of every replica: those at the same place in it."""
    _, layout = state.require_layout("--enable-high-availability")
    (family,) = layout.families["dp_cp"]
    return list(family.split(count, stride=family.size // count))


def replica_peers(count: int) -> list[int]:
    return next(ranks for ranks in replica_peer_sets(count) if dist.get_rank() in ranks)


def rng_file(peers: list[int]) -> str:
    return f"streams-{peers[0]}.pt"


@dataclass(frozen=True)
class StepSnapshot:
    """The small state of a finished step."""

    progress: dict[str, Any]
    changing: dict[str, Any]
    #: Those of this rank and of its replica peers.
    rng_states: dict[str, Any]


class Rescuer:
    """Every rank builds one when training starts."""

    def __init__(self, model: ModelState, scheduler: Any) -> None:
        self._model, self._scheduler = model, scheduler
        self.iteration = counters().iteration
        self.flops = counters().num_floating_point_operations_so_far
        #: The iteration of the last ordinary checkpoint. `train` begins by making it this one.
        self.follows = self.iteration
        count = settings.get().optimizer_replica_num
        self._peers = replica_peers(count)
        self._peer_group, _ = dist.new_subgroups_by_enumeration(
            replica_peer_sets(count), backend="gloo"
        )
        self._device, self._side_stream = torch.cuda.current_device(), torch.cuda.Stream()
        self._token = torch.zeros(1, device="cuda")
        names = [rng_file(self._peers), *(owner.file for owner in model.owners.values())]
        everyone = from_all_ranks((f"launch_{uuid.uuid4().hex[:12]}", names))
        self._all_files = sorted({name for _, names in everyone for name in names})
        self.guard = Guard(files.root(settings.get().save) / everyone[0][0], self._save)

    def finish_step(self) -> None:
        """Record the small state, and leave this rank's RNG states with its replica peers."""
        progress = {
            "iteration": self.iteration,
            "follows": self.follows,
            "flops": self.flops,
            "counters": {name: getattr(counters(), name) for name in COUNTERS},
            "scheduler": self._scheduler.state_dict(),
        }
        changing = self._model.changing()
        sizes, packed = rng_state.pack(megatron_rng.current())
        torch.cuda.current_stream().synchronize()
        states = [torch.empty_like(packed) for _ in self._peers]
        dist.all_gather(states, packed, self._peer_group)
        self.guard.finish_step(StepSnapshot(progress, changing, {"sizes": sizes, "states": states}))

    def wait_for_all(self) -> None:
        dist.all_reduce(self._token)
        self._token.item()

    def _save(self, snapshot: StepSnapshot) -> str:
        flags, iteration, started = settings.get(), snapshot.progress["iteration"], time.monotonic()
        if iteration <= (tracker.read(flags.save) or 0):
            return f"nothing has changed since iteration {iteration}"
        names = (*MODEL_FLAGS, *RANK_FLAGS, *SCALE_FLAGS)
        job = {name: getattr(flags, name, None) for name in names}
        contents = {
            PROGRESS: lambda: {**snapshot.progress, "flags": job, "files": self._all_files},
            rng_file(self._peers): lambda: snapshot.rng_states,
        }
        for expert, owner in self._model.owners.items():
            contents[owner.file] = partial(self._model.contents, expert, snapshot.changing)
        folder = tracker.folder(self.guard.rescue_folder, iteration)
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._side_stream):  # the training stream may wait for the dead rank
            files.write_once(folder, contents)
        seconds = time.monotonic() - started
        return f"its part of iteration {iteration} is in {folder}, after {seconds:.1f} s"
