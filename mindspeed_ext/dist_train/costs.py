"""What a sub-model costs, from its shape or from measurements. Balance and the planner use it.

Work is counted in units: what `seq_length` is the length of, such as an image. A sample has any
number of them. Times are in seconds, and sizes in bytes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mindspeed_ext.dist_train.config import SubModel
from mindspeed_ext.utils import parameters

MB = 2**20
_SHAPE = ("num_layers", "hidden_size", "seq_length")


@dataclass(frozen=True)
class Machine:
    """The defaults are round figures for a node of eight accelerators, and are not measured."""

    memory: float = 64 * 2**30
    #: What a device sustains in matrix products.
    flops: float = 150e12
    #: What a device can send, inside its node and beyond it.
    node_bandwidth: float = 100e9
    network_bandwidth: float = 25e9
    latency: float = 20e-6
    devices_per_node: int = 8
    #: The bytes of a weight or an activation.
    width: int = 2
    sharded_optimizer: bool = True

    def bandwidth(self, reach: int) -> float:
        """Among ranks that lie within `reach` consecutive ones."""
        return self.node_bandwidth if reach <= self.devices_per_node else self.network_bandwidth

    def gather(self, size: float, ranks: int, reach: int) -> float:
        """An all-gather, reduce-scatter or all-to-all of `size` bytes in all."""
        return (
            0 if ranks == 1 else self.latency + size * (ranks - 1) / ranks / self.bandwidth(reach)
        )


@dataclass(frozen=True)
class Cost:
    """A whole sub-model on one device, for one unit."""

    forward: float
    backward: float
    #: Of a forward and a backward pass together, whatever their number of units.
    overhead: float
    #: The optimizer's step.
    update: float
    parameters: float
    #: Kept for the backward pass.
    activations: float
    #: What passes from layer to layer, and what goes to the consumer.
    hidden: float
    output: float
    layers: int
    #: Of the parameters: the embedding's, which are as many as the output layer's; the experts'.
    embedding: float = 0
    experts: float = 0
    #: The output layer's part of the time, and of the activations.
    head: float = 0
    logits: float = 0
    #: How many experts take a token.
    routed: int = 0

    @classmethod
    def of(cls, model: SubModel, machine: Machine) -> "Cost":
        """Measured values take the place of those that follow from the shape."""
        given, shape = model.cost, _shape(model.args, model.cost, machine)
        if not (shape or ("forward_ms" in given and "parameters" in given)):
            raise model.error(
                f"its cost needs {', '.join(_SHAPE)} under args, or else forward_ms and "
                "parameters under cost"
            )
        values = {"layers": model.args.get("num_layers", 1), "activations": 0} | shape
        for key, name, factor in _MEASURED:
            if key in given:
                values[name] = given[key] * factor
        values.setdefault("output", values.get("hidden", 0))
        usual = {
            "hidden": values["output"],
            "backward": 2 * values["forward"],
            "overhead": 0,
            "update": values["parameters"] * _UPDATE_FLOPS / machine.flops,
        }
        return cls(**usual | values)

    def unit(self, frozen: bool) -> float:
        return self.forward + (0 if frozen else self.backward)


_MEASURED = (
    *((f"{name}_ms", name, 1e-3) for name in ("forward", "backward", "overhead", "update")),
    ("parameters", "parameters", 1),
    ("activation_mb", "activations", MB),
    ("output_mb", "output", MB),
)
#: Adam moves about 30 bytes a parameter, and a device does about 100 FLOP while it moves one.
_UPDATE_FLOPS = 3000


def _shape(args: Mapping[str, Any], given: Mapping[str, Any], machine: Machine) -> dict[str, Any]:
    """A transformer with fused attention."""
    if not all(args.get(name) for name in _SHAPE):
        return {}
    layers, hidden, tokens = (args[name] for name in _SHAPE)
    heads = args.get("num_attention_heads") or 1
    queries = heads * (args.get("kv_channels") or hidden / heads)
    keys = queries * (args.get("num_query_groups") or heads) / heads
    experts, matrices = args.get("num_experts") or 0, 3 if args.get("swiglu") else 2
    routed = (args.get("moe_router_topk") or 2) if experts else 0
    inner = (experts and args.get("moe_ffn_hidden_size")) or args.get("ffn_hidden_size")
    inner = inner or 8 * hidden / matrices
    attention = parameters.attention(hidden, queries, keys)
    mlp = parameters.mlp(hidden, inner, gated=matrices == 3)
    vocabulary = given.get("vocab_size", 0)
    scores = tokens * queries * (1 if vocabulary else 2)  # a language model's are causal
    blocks, embedding = layers * (attention + mlp * max(routed, 1) + scores), vocabulary * hidden
    kept = layers * (5 * hidden + 2 * (queries + keys) + matrices * inner * max(routed, 1))
    return {
        "forward": 2 * tokens * (blocks + embedding) / machine.flops,
        "parameters": layers * (attention + mlp * max(experts, 1)) + 2 * embedding,
        "activations": tokens * kept * machine.width,
        "hidden": tokens * hidden * machine.width,
        "embedding": embedding,
        "experts": layers * mlp * experts,
        "head": embedding / (blocks + embedding),
        "logits": tokens * vocabulary * 4,
        "routed": routed,
    }


def weights(models: list[SubModel]) -> dict[str, float]:
    """What a unit of each counts for. Where the config does not say that of all, they are equal."""
    if len(models) > 1 and all(_is_known(model) for model in models):
        return {m.name: Cost.of(m, Machine()).unit(m.forward_only) for m in models}
    return {model.name: 1 for model in models}


def _is_known(model: SubModel) -> bool:
    return {"forward_ms", "parameters"} <= model.cost.keys() or all(map(model.args.get, _SHAPE))
