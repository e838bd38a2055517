"""Let torch_npu's profiler take the calls that Megatron makes to PyTorch's, and NVTX ranges."""

import gzip
import inspect
import shutil
import threading
from pathlib import Path
from typing import Any

import torch_npu

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()

if "execution_trace_observer" not in inspect.signature(torch_npu.profiler.profile).parameters:

    @PATCHES.wrap(
        "torch.profiler.profile", reason="This torch_npu takes no execution-trace observer."
    )
    def profile(
        original: Call, *args: Any, execution_trace_observer: Any = None, **options: Any
    ) -> Any:
        if execution_trace_observer is not None:
            raise ConfigError(
                f"torch_npu {torch_npu.__version__} cannot record an execution trace "
                "(--pytorch-profiler-collect-chakra)"
            )
        profiler = original(*args, **options)
        profiler.execution_trace_observer = None
        return profiler


@PATCHES.wrap(
    "torch_npu.profiler.profile.export_chrome_trace",
    reason="Megatron asks for a `.json.gz` file, and torch_npu writes only plain JSON.",
)
def export_chrome_trace(
    original: Call, self: Any, output_path: str, *args: Any, **kwargs: Any
) -> None:
    path = Path(output_path)
    plain = path.with_suffix("") if path.suffix == ".gz" else path
    original(self, str(plain), *args, **kwargs)
    # torch_npu logs a failed export and carries on.
    if plain != path and plain.exists():
        with plain.open("rb") as source, gzip.open(path, "wb") as target:
            shutil.copyfileobj(source, target)
        plain.unlink()


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.ids: list[int] = []


_open = _OpenRanges()
_NVTX = "NVTX ranges become mstx ranges."


@PATCHES.replace("torch.cuda.nvtx.range_push", reason=_NVTX)
def range_push(msg: str) -> int:
    """Like NVTX, return the depth of the range."""
    _open.ids.append(torch_npu.npu.mstx.range_start(msg))
    return len(_open.ids) - 1


@PATCHES.replace("torch.cuda.nvtx.range_pop", reason=_NVTX)
def range_pop() -> int:
    if not _open.ids:
        return -1
    torch_npu.npu.mstx.range_end(_open.ids.pop())
    return len(_open.ids)
