"""Gradient checkpointing, as transformers and verl spell it, in Megatron's terms."""

from collections.abc import Mapping
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hf.source import refuse_unknown

_GRANULARITY, _METHOD, _LAYERS = (
    f"activations_checkpoint_{name}" for name in ("granularity", "method", "num_layers")
)


def fields(options: Mapping[str, Any], num_layers: int) -> dict[str, Any]:
    """verl's method "full" and its count -1, which Megatron refuses, mean every layer."""
    # `use_reentrant` picks between torch's two implementations. Megatron has its own.
    known = (_GRANULARITY, _METHOD, _LAYERS, "use_reentrant")
    refuse_unknown(options, known, "gradient_checkpointing_kwargs")
    granularity = _choice(options, _GRANULARITY, ("full", "selective"))
    method = _choice(options, _METHOD, ("full", "uniform", "block"))
    count = options.get(_LAYERS)
    if count is None or count == -1:
        count = num_layers if method == "block" else 1
    if not isinstance(count, int) or count < 1:
        raise ConfigError(f"{_LAYERS} is {count!r}; it must be positive, or -1 for every layer")
    if granularity == "selective":
        return {"recompute_granularity": granularity}
    return {
        "recompute_granularity": granularity,
        "recompute_method": "block" if method == "block" else "uniform",
        "recompute_num_layers": count,
    }


def check(config: Any) -> None:
    """Older releases find out in the first forward pass, by running past a stage's last layer."""
    virtual = config.virtual_pipeline_model_parallel_size or 1
    stages = config.pipeline_model_parallel_size * virtual
    layers, count = config.num_layers // stages, config.recompute_num_layers
    if config.recompute_method == "uniform" and layers % count:
        raise ConfigError(f"cannot recompute a stage's {layers} layers in runs of {count}")


def _choice(options: Mapping[str, Any], name: str, choices: tuple[str, ...]) -> str:
    value = options.get(name) or choices[0]
    if value not in choices:
        raise ConfigError(f"{name} is {value!r}, not one of {', '.join(choices)}")
    return value
