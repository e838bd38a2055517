"""The option keys, and how each one's text becomes a checked value."""

import importlib.util
import mmap
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.utils.spelling import lookup

Value = int | str
Options = dict[str, Value]

BUFFER = "hccl_buffer_size"
LABEL = "group_name"
OP_MODE = "hccl_op_expansion_mode"
SHARED_BUFFER = "hccl_buffer_name"

_UINT32, _INT32 = 2**32 - 1, 2**31 - 1
_NUMBER = re.compile(r"([-+]?[0-9][0-9_]{0,24})(?:\s*([mg])(?:i?b)?)?", re.IGNORECASE)
_MEGABYTES = {"m": 1, "g": 1024}


@dataclass(frozen=True)
class Number:
    low: int
    high: int
    step: int = 1
    unit: str = ""  # "MB" or "GB" for a size, which may then be written in either

    def read(self, text: str) -> int | None:
        match = _NUMBER.fullmatch(text.strip())
        if not match or (match[2] and not self.unit):
            return None
        value, remainder = int(match[1].replace("_", "")), 0
        if match[2]:
            written, own = (_MEGABYTES[unit[0].lower()] for unit in (match[2], self.unit))
            value, remainder = divmod(value * written, own)
        valid = not remainder and self.low <= value <= self.high and value % self.step == 0
        return value if valid else None

    def __str__(self) -> str:
        kind = "a whole number" if self.step == 1 else f"a multiple of {self.step}"
        return f"{kind}{self.unit and ' of '}{self.unit} from {self.low} to {self.high}"


@dataclass(frozen=True)
class Text:
    max_bytes: int

    def read(self, text: str) -> str | None:
        return text if text.isprintable() and 0 < len(text.encode()) <= self.max_bytes else None

    def __str__(self) -> str:
        return f"one line of text, of 1 to {self.max_bytes} bytes"


@dataclass(frozen=True)
class Choice:
    values: dict[str, Value]

    def read(self, text: str) -> Value | None:
        return {name.lower(): value for name, value in self.values.items()}.get(text.lower())

    def __str__(self) -> str:
        return f"one of {', '.join(self.values)}"


Kind = Number | Text | Choice

_EVERY_TORCH_NPU: dict[str, Kind] = {
    BUFFER: Number(1, _UINT32, unit="MB"),
    LABEL: Text(32),
    OP_MODE: Number(0, 6),
    "qos_traffic_class": Number(0, 252, step=4),
    "qos_service_level": Number(0, 7),
    "hccl_world_rank_id": Number(0, _UINT32),
    "hccl_job_id": Number(2**32, 2**64 - 1),  # torch_npu stores a smaller one as the wrong type
}
_NEWER_TORCH_NPU: dict[str, Kind] = {
    "hccl_sdma_qos": Number(0, 7),
    "hccl_exec_timeout": Number(0, _INT32),
    "hccl_algo": Text(1599),
    "hccl_retry_enable": Text(49),
    "hccl_retry_params": Text(127),
    SHARED_BUFFER: Text(127),
    "hccl_sym_win_max_mem_size_per_rank": Number(1, _UINT32, unit="GB"),
}
HCCL_KEYS = _EVERY_TORCH_NPU | _NEWER_TORCH_NPU
#: What Megatron's own `get_nccl_options` reads.
NCCL_KEYS: dict[str, Kind] = {
    "cga_cluster_size": Number(0, _INT32),
    "max_ctas": Number(0, _INT32),
    "min_ctas": Number(0, _INT32),
    "net_name": Choice({"IB": "IB", "socket": "socket"}),
    "is_high_priority_stream": Choice(
        dict.fromkeys(("true", "yes", "on", "1"), True)
        | dict.fromkeys(("false", "no", "off", "0"), False)
    ),
}
KEYS = HCCL_KEYS | NCCL_KEYS


def key_name(text: str) -> str:
    """The key that `text` spells, if the installed torch_npu has it."""
    key = lookup(text, KEYS, "key")
    if key in _NEWER_TORCH_NPU and (library := _torch_npu_library()) and not _holds(library, key):
        raise ConfigError(
            f"the installed torch_npu ({library.parents[1]}) lacks {key} and would ignore it; "
            f"upgrade it, or keep to {', '.join(_EVERY_TORCH_NPU)}"
        )
    return key


def read_value(key: str, text: str) -> Value:
    value = KEYS[key].read(text)
    if value is None:
        raise ConfigError(f"{key} must be {KEYS[key]}, not {text[:64]!r}")
    return value


def _torch_npu_library() -> Path | None:
    spec = importlib.util.find_spec("torch_npu")
    return Path(spec.origin).parent / "lib" / "libtorch_npu.so" if spec and spec.origin else None


@cache
def _holds(library: Path, key: str) -> bool:
    """Whether the library contains `key`. Version numbers cannot tell: each of torch_npu's
    release lines gained keys at its own post-release.
    """
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(key.encode() + b"\0") >= 0
