"""Local layers that show their parameters under Transformer Engine's names.

The local modules do the work, but are not submodules: they alias a visible module's parameters.
"""

import re
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.moe.experts import SequentialMLP

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patches.process_groups import state

if release.has(changes.CORE_OPS):
    from megatron.core.ops.norm import torch_norm
else:
    from megatron.core.transformer import torch_norm

#: By the visible name of a parameter: the module that uses it, and its name there.
Aliases = dict[str, tuple[torch.nn.Module, str]]


def _take(owner: torch.nn.Module, aliases: Aliases) -> Aliases:
    """Register with `owner` those of the parameters that exist."""
    aliases = {name: to for name, to in aliases.items() if getattr(*to, None) is not None}
    for name, (module, own_name) in aliases.items():
        owner.register_parameter(name, getattr(module, own_name))
    return aliases


def _alias(owner: torch.nn.Module, aliases: Aliases) -> None:
    """Before every use, because leaving the meta device or loading can replace a parameter."""
    for name, (module, own_name) in aliases.items():
        module._parameters[own_name] = owner._parameters[name]


class LayerNormColumnParallelLinear(ColumnParallelLinear):
    """A norm and then the linear layer, with `layer_norm_weight` and `layer_norm_bias`."""

    def __init__(self, input_size: int, *args: Any, config: Any, **kwargs: Any) -> None:
        if (layout := state.layout()) and (layout.tensor.xy or layout.tensor.nd):
            raise ConfigError(
                "--tp-2d and --use-nd-matmul need Megatron's local layer spec, "
                "not Transformer Engine's."
            )
        super().__init__(input_size, *args, config=config, **kwargs)
        norm = torch_norm.WrappedTorchNorm(config, input_size, config.layernorm_epsilon)
        self.__dict__["norm"] = norm.to(self.weight.device, config.params_dtype)
        self._aliases = _take(self, {f"layer_norm_{n}": (norm, n) for n in ("weight", "bias")})

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        _alias(self, self._aliases)
        return super().forward(self.norm(x), *args, **kwargs)


class _GroupedLinear(torch.nn.Module):
    """Holds `weight0`, `bias0`, `weight1` and so on. Calling it points the experts at them."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        kinds = ("weight", "bias")
        aliases = {f"{n}{i}": (layer, n) for n in kinds for i, layer in enumerate(layers)}
        self._aliases = _take(self, aliases)

    def forward(self) -> None:
        _alias(self, self._aliases)


class GroupedMLP(SequentialMLP):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        experts = self.__dict__["local_experts"] = self._modules.pop("local_experts")
        self.linear_fc1 = _GroupedLinear([expert.linear_fc1 for expert in experts])
        self.linear_fc2 = _GroupedLinear([expert.linear_fc2 for expert in experts])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # As calls, so that Megatron's hooks wait for parameters that are being gathered.
        self.linear_fc1()
        self.linear_fc2()
        return super().forward(*args, **kwargs)

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Under `state_dict`'s names. The keys in the checkpoint are right as they are."""
        self.linear_fc1.forward()
        self.linear_fc2.forward()
        local = re.compile(r"local_experts\.(\d+)\.(linear_fc\d\.(?:weight|bias))")
        shards = super().sharded_state_dict(prefix, *args, **kwargs)
        found = ((local.fullmatch(name, len(prefix)), shard) for name, shard in shards.items())
        return {f"{prefix}{match[2]}{match[1]}": shard for match, shard in found if match}
