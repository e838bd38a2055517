"""Hand each group its options: HCCL's on an NPU, NCCL's on CUDA, none on the CPU."""

import os
from typing import Any

import torch

from mindspeed_ext import device, settings
from mindspeed_ext.hccl import keys
from mindspeed_ext.hccl.config import HcclConfig
from mindspeed_ext.patches.process_groups import state
from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.process_groups.layout import WORLD
from mindspeed_ext.utils.log import say_once

PATCHES = PatchSet()


@PATCHES.wrap(
    f"{state.MODULE}.get_nccl_options",
    reason="Megatron builds NCCL's options, which torch_npu drops or rejects.",
)
def get_options(
    original: Call, pg_name: str, nccl_comm_cfgs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    def original_for(name: str, configs: dict[str, Any]) -> Any:
        return original(name, configs, *args, **kwargs)

    setup, given = state.current, nccl_comm_cfgs.get(pg_name)
    if setup is None or given:  # a caller other than the initializer
        config = setup.config if setup else HcclConfig.from_args(settings.get())
        return _options(original_for, pg_name, config.with_options(pg_name, given or {}))
    # An NCCL group keeps the very object that it is given, and torch writes its ranks into it.
    if pg_name not in setup.options or device.current().name == "cuda":
        setup.names.add(pg_name)
        setup.options[pg_name] = _options(original_for, pg_name, setup.config)
    return setup.options[pg_name]


def _options(get_nccl_options: Call, name: str, config: HcclConfig) -> Any:
    device_name = device.current().name
    if device_name == "cuda" and config.nccl(name):
        return get_nccl_options(name, {name: config.nccl(name)})
    return _hccl_options(config.hccl(name)) if device_name == "npu" else None


def _hccl_options(hccl_config: keys.Options) -> Any:
    import torch_npu

    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = hccl_config
    return options


@PATCHES.wrap(
    "torch.distributed.init_process_group",
    reason="Gives the world group its options, which Megatron never asks for.",
    when=lambda: device.current().name != "cpu",
)
def init_process_group(original: Call, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    backend = str(given["backend"] or "nccl").lower()
    if given["pg_options"] is not None or not ("nccl" in backend or "hccl" in backend):
        return original(*args, **kwargs)
    config = _world_config(given["world_size"])
    if device.current().name == "npu":
        given["pg_options"] = _hccl_options(config.hccl(WORLD))
    elif config.nccl(WORLD):
        from megatron.core.parallel_state import get_nccl_options

        given["pg_options"] = get_nccl_options(WORLD, {})
    return original(**given)  # by name: transfer_to_npu rewrites text in positional arguments


def _world_config(world_size: int) -> HcclConfig:
    args = settings.get()
    config = HcclConfig.from_args(args)
    if world_size < 1:
        world_size = int(os.environ.get("WORLD_SIZE", 1))
    one_layout = config.adaptive and not getattr(args, "dist_train", False)
    layout = state.layout_for(vars(args), world_size) if one_layout else None
    return config.sized_for(layout) if layout else config


def update_world(config: HcclConfig) -> None:
    """Bring up to date a world group that was made before its options were known."""
    world: Any = torch.distributed.group.WORLD
    if device.current().name != "npu" or "hccl" not in torch.distributed.get_backend_config(world):
        return
    options = world._get_backend(torch.device("npu")).options
    before, wanted = options.hccl_config, config.hccl(WORLD)
    before.pop("hccl_job_id", None)  # torch_npu makes it anew, and would misread a small one
    options.hccl_config = before | wanted
    if late := [key for key in wanted if before.get(key) != wanted[key] and key != keys.LABEL]:
        say_once(
            f"The world group got {', '.join(late)} after init_process_group, which is too "
            "late if it has run a collective."
        )
