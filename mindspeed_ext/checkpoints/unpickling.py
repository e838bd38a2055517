"""A `pickle` module that builds only the data that checkpoints are known to hold."""

import enum
import io
import pickle
import sys
from typing import IO, Any

from mindspeed_ext.errors import ConfigError

_DCP = "torch.distributed.checkpoint"
#: By module. None of these runs, imports or opens anything that its arguments name.
_ALLOWED = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str "
    "tuple",
    "_codecs": "encode",  # how protocol 2 spells bytes
    "_io": "BytesIO",
    "argparse": "Namespace",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "timedelta",
    "pathlib": "PosixPath PurePosixPath",
    "pathlib._local": "PosixPath PurePosixPath",
    "signal": "Signals",
    "types": "SimpleNamespace",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "torch": "Size Tensor device",
    "torch._C": "Generator",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_parameter _rebuild_parameter_with_state _rebuild_tensor_v2 "
    "_rebuild_tensor_v3",
    "torch.nn.parameter": "Parameter",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage",
    "torch.distributed._shard.sharded_tensor.metadata": "MEM_FORMAT_ENCODING TensorProperties",
    f"{_DCP}.filesystem": "_StorageInfo _StoragePrefix",
    f"{_DCP}.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex "
    "StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    f"{_DCP}.planner": "BytesIOWriteData SavePlan TensorWriteData WriteItem WriteItemType",
    "megatron.core.dist_checkpointing.exchange_utils": "ShardDistribution",
    "megatron.core.dist_checkpointing.mapping": "ShardedTensor",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    "megatron.core.extensions.transformer_engine": "TEDelayedScaling",
    "megatron.core.optimizer.optimizer_config": "OptimizerConfig",
    "megatron.core.rerun_state_machine": "Call",
    "multistorageclient.pathlib": "MultiStoragePath",
    "transformer_engine.common.recipe": "DelayedScaling Float8BlockScaling Float8CurrentScaling "
    "Format MMParams MXFP8BlockScaling NVFP4BlockScaling QParams _FormatHelper",
}
#: Python 2's names, which `torch.save` still writes.
_RENAMED = {"__builtin__.long": "builtins.int", "__builtin__.unicode": "builtins.str"}


class UntrustedError(ConfigError):
    """A file names something that could run code."""


def _untrusted(name: str) -> UntrustedError:
    return UntrustedError(
        f"it holds {name}, which is not known to be plain data, and loading runs no code from a "
        "checkpoint. If you trust it, pass it to torch.serialization.add_safe_globals."
    )


def _rebuild_on_host(storage: Any, *args: Any) -> Any:
    """torch_npu's last argument is the NPU's memory format; the bytes are in the plain one."""
    import torch

    return torch._utils._rebuild_tensor_v2(storage, *args[:-1])


def storage_from_bytes(data: bytes) -> Any:
    """Plain pickle nests a whole `torch.save` file for each storage."""
    import torch

    module = sys.modules[__name__]
    return torch.load(io.BytesIO(data), pickle_module=module, weights_only=False)


def _enum_member(owner: Any, name: str) -> Any:
    """Some releases of Python pickle a member as a call of `getattr`."""
    if not (isinstance(owner, enum.EnumMeta) and name in owner.__members__):
        raise _untrusted("builtins.getattr")
    return getattr(owner, name)


#: torch_npu's names, with what takes their place on any device.
TORCH_NPU: dict[str, Any] = {
    "torch_npu.utils.storage._rebuild_npu_tensor": _rebuild_on_host,
    "torch_npu.npu._format.Format": int,
}
_STAND_INS = TORCH_NPU | {
    "builtins.getattr": _enum_member,
    "megatron.core.safe_globals.safe_load_from_bytes": storage_from_bytes,
    "torch.storage._load_from_bytes": storage_from_bytes,
}


def _imported_from_megatron(module: str, name: str) -> Any:
    is_there = module.startswith("megatron.") and module in sys.modules
    return vars(sys.modules[module]).get(name) if is_there else None


def _registered() -> dict[str, Any]:
    """What Megatron or the program has told torch to trust."""
    import torch

    entries = torch.serialization.get_safe_globals()
    pairs = (
        e if isinstance(e, tuple) else (e, f"{e.__module__}.{e.__qualname__}") for e in entries
    )
    return {name: value for value, name in pairs}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        import torch

        full = f"{module}.{name}"
        full = _RENAMED.get(full, full.replace("__builtin__.", "builtins.", 1))
        module, _, name = full.rpartition(".")
        if full in _STAND_INS:
            return _STAND_INS[full]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if isinstance(known := _imported_from_megatron(module, name), enum.EnumMeta):
            return known
        if name in _ALLOWED.get(module, "").split():
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                raise ConfigError(f"it holds {full}, which is not installed here") from None
        if full in (registered := _registered()):
            return registered[full]
        raise _untrusted(full)


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
