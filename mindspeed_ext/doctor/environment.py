"""Versions and variables. Nothing here imports torch, which may be what is broken."""

import importlib.util
import os
import platform
import runpy
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from mindspeed_ext import __version__
from mindspeed_ext.doctor.findings import Finding
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release

#: The oldest and the newest torch that the tests run on.
TESTED_TORCH = ("2.7", "2.16")
_SOURCE_CANN = "run `source set_env.sh` from the CANN installation"
_FROM_MEGATRON = "it follows --distributed-timeout-minutes"
#: The lowest and the highest value, and what to know when there is none.
_NUMBERS = {
    "HCCL_BUFFSIZE": (1, 2**31 - 1, "each communicator takes twice 200 MB"),
    "HCCL_CONNECT_TIMEOUT": (120, 7200, _FROM_MEGATRON),
    "HCCL_EXEC_TIMEOUT": (0, 2**31 - 1, _FROM_MEGATRON),
    "TASK_QUEUE_ENABLE": (0, 2, "2 takes more of each launch off the main thread"),
}
_OPTIONS = {
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True lessens fragmentation",
    "CPU_AFFINITY_CONF": "1 keeps each rank on cores of its own",
    "HCCL_SOCKET_IFNAME": "on several nodes, it chooses the interface on which they meet",
}


def _version_file(package: str) -> dict[str, Any]:
    """The names in the package's `version.py`; none if it is not installed."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return {}
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))


def has_torch_npu() -> bool:
    return importlib.util.find_spec("torch_npu") is not None


def versions(device: str) -> Iterator[Finding]:
    yield Finding("ok", "mindspeed-ext", __version__)
    yield Finding("ok", "Python", f"{platform.python_version()} on {platform.machine()}")
    yield from torch_findings(_version_file("torch"), _version_file("torch_npu"), device)
    yield cann(device)
    try:
        yield megatron(release.version())
    except ConfigError as error:
        yield Finding("problem", "megatron-core", str(error))
        return
    if release.has_training():
        yield Finding("ok", "megatron.training", "present")
    else:
        absent = (
            "absent; training scripts need megatron-core 0.19 or later, or a Megatron-LM checkout"
        )
        yield Finding("warning", "megatron.training", absent)
    yield _dataset_helpers(release.dataset_helpers())


def torch_findings(torch: dict[str, Any], npu: dict[str, Any], device: str) -> Iterator[Finding]:
    """Judge the contents of the two packages' version files."""
    if not torch:
        yield Finding("problem", "torch", "not installed")
        return
    have = torch["__version__"]
    if device == "npu" and torch.get("cuda"):
        advice = "torch_npu is built against the CPU build, and may abort beside this one"
        yield Finding("warning", "torch", f"{have} is a CUDA build; {advice}")
    else:
        yield _torch_release(have)
    if not npu:
        yield Finding("problem" if device == "npu" else "ok", "torch_npu", "not installed")
        return
    version = npu["__version__"]
    wanted = Version(version).base_version
    if wanted == Version(have).base_version:
        yield Finding("ok", "torch_npu", version)
    else:
        mismatch = f"{version} needs torch {wanted}, not {have}"
        yield Finding("problem" if device == "npu" else "warning", "torch_npu", mismatch)


def _torch_release(version: str) -> Finding:
    oldest, newest = TESTED_TORCH
    if Version(oldest).release <= Version(version).release[:2] <= Version(newest).release:
        return Finding("ok", "torch", f"{version}; the tested range is {oldest} to {newest}")
    return Finding(
        "warning", "torch", f"{version} is outside the tested range, {oldest} to {newest}"
    )


def megatron(version: str) -> Finding:
    if version in release.SUPPORTED:
        return Finding("ok", "megatron-core", version)
    too_old = Version(version) < min(map(Version, release.SUPPORTED))
    detail = f"{version} is not among the tested releases, {', '.join(release.SUPPORTED)}"
    return Finding("problem" if too_old else "warning", "megatron-core", detail)


def cann(device: str) -> Finding:
    if device != "npu":
        return Finding("ok", "CANN", f"not used on {device}")
    for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH"):
        folder = os.environ.get(name)
        if not folder or not Path(folder).is_dir():
            fault = f"names no folder ({folder})" if folder else "is not set"
            return Finding("problem", "CANN", f"{name} {fault}; {_SOURCE_CANN}")
    home = Path(os.environ["ASCEND_HOME_PATH"])
    for info in sorted(
        [*home.glob("ascend_*_install.info"), *home.glob("*/ascend_*_install.info")]
    ):
        for line in info.read_text(errors="replace").splitlines():
            if line.startswith("version="):
                return Finding("ok", "CANN", f"{line.removeprefix('version=')} in {home}")
    return Finding("warning", "CANN", f"no install.info file in {home} gives its version")


def _dataset_helpers(library: Path) -> Finding:
    subject = "dataset helpers"
    if library.exists():
        return Finding("ok", subject, "built")
    missing = [tool for tool in ("make", "g++") if not shutil.which(tool)]
    if not importlib.util.find_spec("pybind11"):
        missing.append("pybind11")
    if missing:
        return Finding("warning", subject, f"building them at start-up needs {', '.join(missing)}")
    return Finding("ok", subject, "will be built at start-up")


def variables(device: str) -> Iterator[Finding]:
    yield _max_connections(device)
    if device == "npu":
        yield from _npu_variables()
    elif has_torch_npu():
        name = "TORCH_DEVICE_BACKEND_AUTOLOAD"
        if os.environ.get(name) == "0":
            yield Finding("ok", name, "0")
        else:
            yield Finding("warning", name, "set it to 0, or `torchrun` itself loads torch_npu")


def _max_connections(device: str) -> Finding:
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    value = os.environ.get(name, "not set")
    if device != "cuda":
        return Finding(
            "ok", name, f"{value}; on {device} it is set for you to what Megatron demands"
        )
    if value == "1":
        return Finding("ok", name, value)
    need = "before Blackwell, Megatron demands 1 for tensor or context parallelism"
    return Finding("warning", name, f"{value}; {need}")


def _npu_variables() -> Iterator[Finding]:
    name = "ASCEND_RT_VISIBLE_DEVICES"
    if name not in os.environ and "CUDA_VISIBLE_DEVICES" in os.environ:
        yield Finding("warning", name, "not set, and CUDA_VISIBLE_DEVICES does not select NPUs")
    else:
        yield Finding("ok", name, os.environ.get(name, "not set"))
    for name, (low, high, unset) in _NUMBERS.items():
        value = os.environ.get(name)
        if value is None or (value.isdecimal() and low <= int(value) <= high):
            yield Finding("ok", name, value or f"not set; {unset}")
        else:
            yield Finding("problem", name, f"{value!r} is not a number from {low} to {high}")
    for name, unset in _OPTIONS.items():
        yield Finding("ok", name, os.environ.get(name, f"not set; {unset}"))
    if os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
        yield Finding("warning", "ASCEND_LAUNCH_BLOCKING", "1; the host waits for every kernel")
