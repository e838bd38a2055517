"""Ask the rulebook about a launch line, away from the machine that will run it."""

from argparse import Namespace

from mindspeed_ext import megatron_flags, rules
from mindspeed_ext.dist_train.config import Config
from mindspeed_ext.patches.release import SUPPORTED
from mindspeed_ext.rules import facts

_NPU_LACKS = frozenset((*facts.CUDA_PACKAGES, "nvidia_resiliency_ext"))
_FROM_CHECKPOINT = ("normalization", "swiglu", "position_embedding_type", "group_query_attention")


def check(args: Namespace, config: Config | None, release: str | None = None) -> list[str]:
    """Refuse what runs nowhere, and return notes on what an NPU or some release would refuse."""
    values = megatron_flags.DEFAULTS | {n: x for n, x in vars(args).items() if x is not None}
    if values.get("use_checkpoint_args"):  # the model is then the checkpoint's
        values |= {name: getattr(args, name) or None for name in _FROM_CHECKPOINT}
    if config is None:
        return _check(values, release)
    values["dist_train"] = True  # --auto implies it
    notes = _check(config.job_wide(values), release)
    for model in config.models:
        with model.blamed():
            notes += _check(values | model.arguments, release)
    return list(dict.fromkeys(notes))


def _check(values: rules.Values, release: str | None) -> list[str]:
    layout = facts.layout_of(values) if "world_size" in values else None
    rules.refuse(rules.broken(values, facts.Site(release), layout))
    sites = (facts.Site(each, "npu", _NPU_LACKS) for each in SUPPORTED)
    found = (problem for site in sites for problem in rules.broken(values, site, layout))
    return [f"Training on an NPU would stop: {problem}" for problem in dict.fromkeys(found)]
