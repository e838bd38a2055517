"""`mindspeed-ext plan --auto`: choose a `--dist-train` placement, and say what it should do."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from math import isfinite
from typing import TYPE_CHECKING

from mindspeed_ext.dist_train.config import SubModel
from mindspeed_ext.dist_train.costs import Machine
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.utils.flags import flag

if TYPE_CHECKING:
    from mindspeed_ext.plan.auto.prediction import Problem

MOST_DEVICES = MOST_SAMPLES = 16_384
#: For each flag: the field of `Machine`, the flag's unit in that field's, and what it is.
_RATES = {
    "device_memory": ("memory", 2**30, "GB", "What a device has for tensors"),
    "device_tflops": ("flops", 1e12, "TFLOP/s", "What a device sustains"),
    "node_bandwidth": ("node_bandwidth", 1e9, "GB/s", "What a device can send inside its node"),
    "network_bandwidth": ("network_bandwidth", 1e9, "GB/s", "What it can send to other nodes"),
    "latency": ("latency", 1e-6, "microseconds", "What any message or collective takes"),
}
_OWN = (*_RATES, "write_config", "no_balance")
#: Megatron's flags that describe a model, for the sub-models whose `args` do not.
_SHAPE = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels"),
    *("seq_length", "swiglu", "num_experts", "moe_ffn_hidden_size"),
)


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("choosing a --dist-train placement").add_argument
    add("--auto", metavar="FILE", help="Place the sub-models that FILE lists, with their costs.")
    add("--write-config", metavar="FILE", help="Write the result, for --dist-train-config.")
    add("--global-batch-size", metavar="N", help=f"Needed by --auto; at most {MOST_SAMPLES}.")
    for name, (field, factor, unit, meaning) in _RATES.items():
        usual = "needed" if field == "memory" else f"default {getattr(Machine, field) / factor:g}"
        add(flag(name), type=float, metavar="X", help=f"{meaning}, in {unit}; {usual}.")
    add("--no-balance", action="store_true", default=None, help="The data has no sample_cost.")


def refuse_strays(args: Namespace) -> None:
    if given := [flag(name) for name in _OWN if getattr(args, name) is not None]:
        raise ConfigError(f"{given[0]} needs --auto FILE.")


def problem(args: Namespace) -> "Problem":
    from mindspeed_ext.plan.auto import files
    from mindspeed_ext.plan.auto.prediction import Problem

    if args.device_memory is None or args.global_batch_size is None:
        raise ConfigError("--auto needs --device-memory GB and --global-batch-size N.")
    samples = int(text) if (text := args.global_batch_size).isdecimal() and len(text) < 9 else 0
    if not 1 <= samples <= MOST_SAMPLES:
        raise ConfigError(f"--auto takes a --global-batch-size of 1 to {MOST_SAMPLES}, not {text}.")
    if not 1 <= args.world_size <= MOST_DEVICES:
        raise ConfigError(f"--auto takes a --world-size of 1 to {MOST_DEVICES}.")
    if args.micro_batch_size is not None and args.micro_batch_size < 1:
        raise ConfigError(f"--micro-batch-size must be at least 1, not {args.micro_batch_size}.")
    config, pinned = files.read(args.auto)
    models = tuple(_with_flags(model, args, model is config.last) for model in config.models)
    return Problem(
        replace(config, models=models),
        pinned,
        args.world_size,
        samples,
        _machine(args),
        args.micro_batch_size,
        not args.no_balance,
        args.calculate_per_token_loss,
    )


def _with_flags(model: SubModel, args: Namespace, is_last: bool) -> SubModel:
    """As in training, the launch line gives what an entry's `args` leave out."""
    optional = {"num_query_groups": args.group_query_attention, "moe_router_topk": args.num_experts}
    names = [*_SHAPE, *(name for name, applies in optional.items() if applies)]
    shape = {name: value for name in names if (value := getattr(args, name))}
    vocabulary = {"vocab_size": args.padded_vocab_size or args.vocab_size}
    words = vocabulary if is_last and vocabulary["vocab_size"] else {}
    if negative := [name for name, value in (shape | words).items() if value < 0]:
        raise ConfigError(f"{flag(negative[0])} must not be negative.")
    return replace(model, args=shape | model.args, cost=words | model.cost)


def _machine(args: Namespace) -> Machine:
    rates = {}
    for name, (field, factor, unit, _) in _RATES.items():
        if (value := getattr(args, name)) is not None:
            if not (isfinite(value * factor) and value >= 1e-9):
                raise ConfigError(f"{flag(name)} must be a number of {unit} above 0, not {value}.")
            rates[field] = value * factor
    return Machine(
        **rates,
        devices_per_node=args.devices_per_node,
        width=2 if args.bf16 or args.fp16 else 4,
        sharded_optimizer=args.use_distributed_optimizer,
    )
