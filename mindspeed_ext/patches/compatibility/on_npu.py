"""The places where Megatron counts on NCCL's name, or on what a fork inherits from CUDA."""

from typing import Any

import torch

from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()


def _on_hccl() -> bool:
    return "hccl" in torch.distributed.get_backend()  # or "cpu:gloo,npu:hccl"


@PATCHES.wrap(
    "megatron.training.dist_signal_handler.get_device",
    reason="`--exit-signal-handler` raises on a backend that is neither NCCL nor gloo.",
)
def signal_device(original: Call, local_rank: int | None = None, *args: Any, **kwargs: Any) -> Any:
    if not _on_hccl():
        return original(local_rank, *args, **kwargs)
    return torch.device("npu" if local_rank is None else f"npu:{local_rank}")


@PATCHES.wrap(
    "megatron.core.utils.StragglerDetector.configure",
    reason="`--log-straggler` would broadcast a CPU tensor over HCCL.",
)
def straggler_device(original: Call, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.dev is not None and _on_hccl():
        self.dev = torch.cuda.current_device()


@PATCHES.wrap(
    "megatron.core.dist_checkpointing.strategies.filesystem_async"
    ".FileSystemWriterAsync.preload_tensors",
    reason="The checkpoint's writers are forked, and a fork does not inherit pinned memory.",
    until="0.20",
)
def preload_unpinned(
    original: Call, write_buckets: Any, non_blocking: bool = True, *args: Any, **kwargs: Any
) -> Any:
    # Only a blocking copy lands in ordinary memory.
    buckets = original(write_buckets, False, *args, **kwargs)
    for *_, (_, tensors) in buckets:
        # Offloaded optimizer state was pinned already.
        tensors[:] = [(item, x.clone() if x.is_pinned() else x) for item, x in tensors]
    return buckets
