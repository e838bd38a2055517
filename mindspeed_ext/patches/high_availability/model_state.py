"""Find a rank's share of the weights and optimizer state in Megatron's objects, and put it back."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.high_availability import files, pieces


@dataclass(frozen=True)
class Owner:
    """A model-parallel part of the model, and which shard of its state this rank holds."""

    name: str
    shard: int
    shards: int

    @property
    def file(self) -> str:
        return f"{self.name}.{self.shard}of{self.shards}.pt"


def _is_expert(param: torch.Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def _owner(expert: bool) -> Owner:
    from megatron.core import parallel_state as mpu

    from mindspeed_ext.patches.high_availability import replicas

    name = f"pp{mpu.get_pipeline_model_parallel_rank()}"
    if expert:
        name += f"-ep{mpu.get_expert_model_parallel_rank()}"
        name += f"-etp{mpu.get_expert_tensor_parallel_rank()}"
        group = replicas.ttp_get_dp_ep_replica_group()
    else:
        name += f"-tp{mpu.get_tensor_model_parallel_rank()}"
        group = replicas.ttp_get_dp_cp_replica_group()
    sharded = settings.get().use_distributed_optimizer
    return Owner(name, group.rank(), group.size()) if sharded else Owner(name, 0, 1)


def _masters(part: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor, int]]:
    """Each model parameter, the tensor that the optimizer updates for it, and where that starts."""
    if hasattr(part, "gbuf_ranges"):  # the distributed optimizer
        in_place = part.config.use_precision_aware_optimizer
        halves = part.shard_float16_groups if in_place else part.shard_fp32_from_float16_groups
        params = chain(*part.model_float16_groups, *part.model_fp32_groups)
        for param, master in zip(params, chain(*halves, *part.shard_fp32_groups), strict=True):
            yield param, master, part._get_model_param_range_map(param)["param"].start
        return
    halves = chain(*getattr(part, "float16_groups", []))
    copies = chain(*getattr(part, "fp32_from_float16_groups", []))
    params_by_copy = dict(zip(copies, halves, strict=True))
    for master in part.get_parameters():
        yield params_by_copy.get(master, master), master, 0


class ModelState:
    def __init__(self, model: list[Any], optimizer: Any) -> None:
        from megatron.training.training import unwrap_model

        self.chunks = model
        self._parts = getattr(optimizer, "chained_optimizers", [optimizer])
        self._trained = [part for part in self._parts if not part.is_stub_optimizer]
        whole = torch.nn.ModuleList(unwrap_model(model))
        self._names: dict[torch.Tensor, str] = {p: name for name, p in whole.named_parameters()}
        self._buffers = {
            f"{prefix}.{name}": (module, name)
            for prefix, module in whole.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }
        #: By whether they are the experts.
        self.owners = {kind: _owner(kind) for kind in {False, *map(_is_expert, self._names)}}

    def changing(self) -> dict[str, Any]:
        """A copy of what changes before an update begins: the router's bias, the loss scale."""
        buffers = {key: getattr(*place).clone() for key, place in self._buffers.items()}
        scalers = [copy.deepcopy(scaler.state_dict()) for scaler in self._scalers()]
        return {"buffers": buffers, "scalers": scalers}

    def _scalers(self) -> list[Any]:
        return [part.grad_scaler for part in self._parts if getattr(part, "grad_scaler", None)]

    def _frozen(self) -> dict[str, torch.Tensor]:
        return {name: param for param, name in self._names.items() if not param.requires_grad}

    def contents(self, expert: bool, changing: dict[str, Any]) -> files.Content:
        """This rank's file for one of its owners. It launches no work on the device."""
        found, steps = {}, {}
        for part in self._trained:
            inner = part.optimizer
            counted = {
                p: group.get("step") for group in inner.param_groups for p in group["params"]
            }
            for param, master, start in _masters(part):
                if _is_expert(param) == expert:
                    name, state = self._names[param], inner.state.get(master, {})
                    found[name] = pieces.piece(param.shape, start, master, state)
                    steps[name] = counted[master]  # NVIDIA's fused optimizers count by group
        content = {"pieces": found, "group_steps": steps}
        if self.owners[expert].shard == 0:
            frozen = {n: p for n, p in self._frozen().items() if _is_expert(p) == expert}
            content |= {"frozen": frozen, **({} if expert else changing)}
        return content

    def read(self, folder: Path, names: list[str]) -> dict[str, Any]:
        """All that this rank needs out of the files `names`. It changes nothing."""
        shards = [
            files.read(folder / name)
            for name in names
            if name.partition(".")[0] in {owner.name for owner in self.owners.values()}
        ]
        saved: dict[str, Any] = {
            key: {name: value for shard in shards for name, value in shard.get(key, {}).items()}
            for key in ("pieces", "group_steps", "frozen", "buffers")
        }
        self._check_names(saved)
        saved["scalers"] = [state for shard in shards for state in shard.get("scalers", [])]
        if len(saved["scalers"]) != len(self._scalers()):
            raise ConfigError("it was saved with other loss-scaling flags")
        saved["states"] = {}
        for param, master, start in (each for part in self._trained for each in _masters(part)):
            name = self._names[param]
            runs = [shard["pieces"][name] for shard in shards if name in shard["pieces"]]
            state = pieces.cut(name, runs, param.shape, start, master)
            if not all(tensor.isfinite().all() for tensor in state.values()):
                raise files.Incomplete(f"{name} or its optimizer state is not finite")
            saved["states"][master] = name, state
        for param, name in self._names.items():
            if name in saved["frozen"] and saved["frozen"][name].shape != param.shape:
                raise ConfigError(f"the model's {name} has another shape there")
        return saved

    def _check_names(self, saved: dict[str, Any]) -> None:
        own = {
            "pieces": {name for param, name in self._names.items() if param.requires_grad},
            "frozen": set(self._frozen()),
            "buffers": set(self._buffers),
        }
        for key, names in own.items():
            if unmatched := names ^ set(saved[key]):
                raise ConfigError(f"it is of another model: only one has {min(unmatched)}")

    @torch.no_grad()
    def load(self, saved: dict[str, Any]) -> None:
        """Take what `read` returned. Every rank calls it."""
        for name, param in self._frozen().items():
            param.copy_(saved["frozen"][name])
        for key, place in self._buffers.items():
            buffer = getattr(*place)  # the router widens its bias on first use, so keep the dtype
            buffer.data = saved["buffers"][key].to(buffer.device, copy=True)
        for scaler, state in zip(self._scalers(), saved["scalers"], strict=True):
            scaler.load_state_dict(copy.deepcopy(state))
        for part in self._trained:
            _load_optimizer(part, saved)
        if settings.get().use_distributed_optimizer:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)


def _load_optimizer(part: Any, saved: dict[str, Any]) -> None:
    inner, states = part.optimizer, {}
    groups = inner.state_dict()["param_groups"]
    for live, group in zip(inner.param_groups, groups, strict=True):
        for master, number in zip(live["params"], group["params"], strict=True):
            name, states[number] = saved["states"][master]
            master.copy_(states[number].pop("param"))
            if saved["group_steps"][name] is not None:
                group["step"] = saved["group_steps"][name]
    if hasattr(inner, "update_fp32_param_by_new_param"):  # offloaded, and perhaps never stepped
        inner.update_fp32_param_by_new_param()
    if any(states.values()):
        inner.load_state_dict({"state": states, "param_groups": groups})
    if hasattr(part, "_copy_main_params_to_model_params"):
        part._copy_main_params_to_model_params()
