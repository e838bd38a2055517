"""Which Megatron is on the path, found without importing it."""

import functools
import importlib.util
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from packaging.version import Version

from mindspeed_ext.errors import ConfigError

#: The releases that the tests run on.
SUPPORTED = ("0.12.1", "0.16.0", "0.16.1", "0.17.1", "0.18.2", "0.19.0", "0.21.0")


@functools.cache
def core_folder() -> Path:
    spec = importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.core")
    if spec is None or spec.origin is None:
        raise ConfigError(
            "megatron.core is not installed: `pip install megatron-core`, "
            "or put a Megatron-LM checkout on PYTHONPATH"
        )
    return Path(spec.origin).parent


def dataset_helpers() -> Path:
    """Megatron's C++ extension for this Python, whether or not it has been built."""
    return core_folder() / "datasets" / f"helpers_cpp{EXTENSION_SUFFIXES[0]}"


@functools.cache
def version() -> str:
    """Read from the source: a checkout on the path shadows the wheel, but not its metadata."""
    path = core_folder() / "package_info.py"
    info: dict[str, object] = {"__file__": str(path), "__name__": "package_info"}
    exec(path.read_bytes(), info)  # not by runpy, which needs a `sys.argv[0]`
    return f"{info['MAJOR']}.{info['MINOR']}.{info['PATCH']}"


def at_least(release: str) -> bool:
    return Version(version()) >= Version(release)


def has(change: str) -> bool:
    """Whether the installed release has `change`, a name from `changes`."""
    return at_least(change)


def has_training() -> bool:
    """Whether Megatron's training loop is present; wheels ship it from 0.17."""
    core_folder()
    return importlib.util.find_spec("megatron.training") is not None
