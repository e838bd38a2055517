"""AdamW with its state in host memory, behind the interface of Megatron's hybrid optimizer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.errors import ConfigError

Group = dict[str, Any]


class _State(dict[str, Tensor]):
    """Megatron loads by assignment. Copying instead keeps each tensor ours, and where it is."""

    def __setitem__(self, name: str, value: Tensor) -> None:
        if name in self:
            self[name].copy_(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # copies and pickles are plain


class CpuAdamW(torch.optim.Optimizer):
    """Holds fp32 weights and moments: on the host for `offload_fraction` of the elements.

    Copies run on the current stream, so they are ordered with the model's own work.
    State is made on first use, from the weights as they are then.
    """

    def __init__(self, params: list[Group], **options: Any) -> None:
        for param in (p for group in params for p in group["params"] if not p.is_leaf):
            param.retain_grad()  # older releases' fp32 shards are views, which torch would refuse
        names = ("lr", "betas", "eps", "weight_decay", "bias_correction")
        super().__init__(params, {name: options[name] for name in names})
        self.defaults = options  # Megatron builds the optimizer of the shards from these
        self._host_grads: dict[Tensor, Tensor] = {}
        if not 0 <= options["offload_fraction"] <= 1:
            raise ConfigError(
                f"--optimizer-offload-fraction is {options['offload_fraction']}, not from 0 to 1"
            )

    def _members(self) -> Iterator[tuple[Group, Tensor]]:
        return ((group, param) for group in self.param_groups for param in group["params"])

    def is_offloaded(self, param: Tensor) -> bool:
        return param in self._host_grads

    @torch.no_grad()
    def create_state(self) -> None:
        if self.state:
            return
        params = [param for _, param in self._members()]
        left = self.defaults["offload_fraction"] * sum(param.numel() for param in params)
        for param in params:
            if left > 0:
                left -= param.numel()
                self._host_grads[param] = _on_host(param, self.defaults["pin_cpu_grads"])
                master = _on_host(param, self.defaults["pin_cpu_params"]).copy_(param)
            else:
                master = param.detach().float()  # an fp32 parameter is its own master
            self.state[param] = _State(
                step=torch.zeros((), device="cpu"),
                exp_avg=torch.zeros_like(master),
                exp_avg_sq=torch.zeros_like(master),
                master_param=master,
            )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.create_state()
        overlap = self.defaults["overlap_cpu_optimizer_d2h_h2d"]
        members = [(group, param) for group, param in self._members() if _grad(param) is not None]
        fetching = []
        for group, param in members:
            if self.is_offloaded(param):
                self._host_grads[param].copy_(_grad(param), non_blocking=overlap)
                fetching.append((group, param, torch.cuda.current_stream().record_event()))
        for group, param in members:
            if not self.is_offloaded(param):
                param.copy_(self._update(group, param, _grad(param).float()))
        for group, param, fetched in fetching:
            fetched.synchronize()  # which also ends the last step's copy from the master
            param.copy_(self._update(group, param, self._host_grads[param]), non_blocking=overlap)

    def _update(self, group: Group, param: Tensor, grad: Tensor) -> Tensor:
        state, (beta1, beta2) = self.state[param], group["betas"]
        tensors = state["master_param"], grad, state["exp_avg"], state["exp_avg_sq"], state["step"]
        rates: Any = {name: float(group[name]) for name in ("lr", "eps", "weight_decay")}
        ops.adamw(*([tensor] for tensor in tensors), beta1=beta1, beta2=beta2, **rates)
        return tensors[0]

    def state_dict(self) -> dict[str, Any]:
        self.create_state()
        return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """In place: torch's own would move the state to each parameter's device and dtype."""
        self.create_state()
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({**saved, "params": group["params"]})
            for param, index in zip(group["params"], saved["params"], strict=True):
                for name, value in state_dict["state"][index].items():
                    self.state[param][name] = value

    @torch.no_grad()
    def update_fp32_param_by_new_param(self) -> None:
        """The model's weights were set from outside."""
        for param, state in self.state.items():
            state["master_param"].copy_(param)

    dummy_step = create_state

    def _sync_hdo_state_to_sub_optimizers(self) -> None:
        """Megatron calls this after loading. There are no inner optimizers to tell."""


def _on_host(like: Tensor, pinned: bool) -> Tensor:
    """New memory, where `.cpu()` would return a CPU tensor itself."""
    return torch.empty(like.shape, dtype=torch.float32, device="cpu", pin_memory=pinned)


def _grad(param: Tensor) -> Any:
    return getattr(param, "decoupled_grad", param.grad)
