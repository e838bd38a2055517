"""The parity run for a `--dist-train` config, shrunk if need be."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindspeed_ext.dist_train.config import DEGREES, Config, SubModel
from mindspeed_ext.dist_train.placement import Placement
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parity.job import MultimodalJob
from mindspeed_ext.utils.flags import flag
from mindspeed_ext.verify import real_size, shrink, tiny
from mindspeed_ext.verify.flags import ENDS, Values
from mindspeed_ext.verify.shrink import MOST_RANKS

#: The keys of an entry that decide where and when it runs.
_PLACING = (
    *("name", "world_size", *DEGREES),
    *("forward_only", "main_dp", "inputs", "shares", "span", "run_ahead"),
)
#: What the tiny sub-models cannot follow.
_UNSERVED = (
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
    "hierarchical_context_parallel_sizes",
    "num_distributed_optimizer_instances",
    "mtp_num_layers",
    *ENDS,
)
_EP = "expert_model_parallel_size"
_UNEVEN = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")


def check(config: Config, values: Values) -> list[str]:
    """Refuse the sub-models' real sizes, and return the settings that the tiny ones leave out."""
    for name in _UNSERVED:
        if values[name] and (values[name] != 1 or name in ENDS or "layers" in name):
            raise ConfigError(f"there are no tiny sub-models for {flag(name)}.")
    for model in config.models:
        model.check_experts((values | model.args)["num_experts"])
        batch = {} if model is config.main else {"global_batch_size": None}
        with model.blamed():
            real_size.check(_own(model, values) | model.args | batch)
    uneven = [flag(name) for name in _UNEVEN if (values | config.last.args)[name]]
    encoders = config.models[:-1]
    experts = [f"{model.name}.{_EP}" for model in encoders if model.degrees[_EP] > 1]
    return uneven + [f"{model.name}.args" for model in encoders if model.args] + experts


def prepare(
    config: Config, values: Values, ours: list[str], folder: Path
) -> tuple[MultimodalJob, list[str]]:
    """The job, whose config is written into `folder`, and what shrinking changed."""
    dense = (replace(model, expert_model_parallel_size=1) for model in config.models[:-1])
    small, values, changes = _shrunk(replace(config, models=(*dense, config.last)), values)
    path = folder / "sub-models.json"
    path.write_text(json.dumps({"model_config": list(map(_entry, small.models))}))
    layouts = list(Placement.of(small, small.ranks(small.last).stop, values).layouts.values())
    fields = tiny.job_fields(values | small.last.args, layouts)
    flags = {name: values[name] for name in ours}
    flags |= {"dist_train_config": str(path), "mm_model": None}
    return MultimodalJob.for_config(str(path), flags=flags, **fields), changes


def _entry(model: SubModel) -> dict[str, Any]:
    entry = {key: getattr(model, key) for key in _PLACING}
    return {key: value for key, value in entry.items() if value or key == "inputs"}


def _own(model: SubModel, values: Values) -> Values:
    return values | model.degrees | {"world_size": model.world_size}


def _shrunk(config: Config, values: Values) -> tuple[Config, Values, list[str]]:
    """Take ranks from the largest sub-model until all fit."""
    if config.ranks(config.last).stop <= MOST_RANKS:
        return config, values, []
    if len(config.owners) > MOST_RANKS:
        raise ConfigError(f"{len(config.owners)} sub-models do not fit {MOST_RANKS} ranks.")
    # The flags that cut TP and CP further are job-wide, and shrink with the last sub-model.
    last = shrink.shrink(_own(config.last, values), always=True)
    small = {
        model.name: shrink.shrink(_own(model, last), always=True) for model in config.owners[:-1]
    } | {config.last.name: last}
    while sum(own["world_size"] for own in small.values()) > MOST_RANKS:
        name = max(small, key=lambda name: small[name]["world_size"])
        small[name] = shrink.shrink(small[name], small[name]["world_size"] - 1)
    last = small[config.last.name]
    for colocated_model in (model for model in config.models if model.shares):
        size = small[str(colocated_model.shares)]["world_size"]
        small[colocated_model.name] = shrink.shrink(_own(colocated_model, last), size, always=True)
        small[colocated_model.name]["world_size"] = size
    models, changes = [], []
    for model in config.models:
        own = small[model.name]
        sizes = {key: own[key] for key in ("world_size", *DEGREES)}
        models.append(replace(model, **sizes, span=model.span and min(model.span, 2)))
        before = _own(model, values if model is config.last else own)
        changes += [f"{model.name}: {change}" for change in shrink.changes(before, own)]
    return Config(config.path, tuple(models)), last, changes
