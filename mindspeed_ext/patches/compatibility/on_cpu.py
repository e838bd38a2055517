"""The places where Megatron notices that its tensors are on the CPU."""

import importlib
import logging
from typing import Any

import torch

from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()


@PATCHES.wrap(
    "megatron.training.initialize.initialize_megatron", reason="Megatron asserts that it has CUDA."
)
def allow_no_cuda(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    call.arguments["allow_no_cuda"] = True
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(
    "megatron.core.transformer.moe.moe_utils.maybe_move_tensor_to_cpu",
    reason="MoE split sizes become NumPy arrays only when they leave CUDA.",
)
def sizes_as_numpy(
    original: Call, tensor: Any, as_numpy: bool = False, *args: Any, **kwargs: Any
) -> Any:
    tensor = original(tensor, as_numpy, *args, **kwargs)
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _is_not_rng_warning(record: logging.LogRecord) -> bool:
    return "CPU RNG state changed" not in str(record.msg)


@PATCHES.wrap(
    "megatron.core.tensor_parallel.random.CudaRNGStatesTracker.add",
    reason="The tracker warns whenever the CPU's generator advances, which here is its job.",
)
def expect_cpu_draws(original: Call, *args: Any, **kwargs: Any) -> Any:
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(_is_not_rng_warning)
    return original(*args, **kwargs)


@PATCHES.wrap(
    "megatron.training.training.build_pretraining_data_loader",
    reason="Starting a loader draws from the CPU's generator, and so shifts dropout.",
    until="0.21",
)
def with_own_generator(original: Call, *args: Any, **kwargs: Any) -> Any:
    loader = original(*args, **kwargs)
    if isinstance(loader, torch.utils.data.DataLoader) and loader.generator is None:
        loader.generator = torch.Generator().manual_seed(torch.initial_seed())
    return loader


@PATCHES.wrap(
    "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding.YarnRotaryEmbedding.__init__",
    reason="YaRN enters `torch.device(0)`, which means an accelerator.",
)
def yarn_on_cpu(original: Call, *args: Any, **kwargs: Any) -> None:
    call = bind(original, args, kwargs)
    call.arguments["use_cpu_initialization"] = True
    original(*call.args, **call.kwargs)


@PATCHES.replace("torch.cuda.mem_get_info", reason="verl logs free and total memory.")
def free_and_total(*args: Any, **kwargs: Any) -> tuple[int, int]:
    memory = importlib.import_module("psutil").virtual_memory()
    return memory.available, memory.total


@PATCHES.wrap(
    "torch._C._nn._parse_to",
    reason="verl moves a TensorDict to a device's number, which means an accelerator.",
)
def number_as_cpu(original: Call, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is int:
        args = ("cpu", *args[1:])
    return original(*args, **kwargs)
