"""Send small values to a device without waiting for it."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """`values` on `device`. Only a copy from pinned memory leaves the host free to go on."""
    with torch.inference_mode(False):  # It may be cached, and a training step be the next user.
        on_host = torch.as_tensor(values, dtype=dtype, device="cpu")
        if torch.device(device).type in ("cpu", "meta"):
            return on_host.to(device)
        return on_host.pin_memory().to(device, non_blocking=True)
