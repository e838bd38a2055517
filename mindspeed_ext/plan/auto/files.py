"""Read the sub-models that are to be placed, and write the config that places them."""

from dataclasses import fields
from math import gcd
from typing import Any

import yaml

from mindspeed_ext.dist_train import config_file
from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.plan.auto.prediction import Prediction
from mindspeed_ext.plan.auto.stages import replicas

MOST_SUB_MODELS = 6


def read(path: str) -> tuple[Config, dict[str, frozenset[str]]]:
    """The sub-models, and the keys that each one's entry sets."""
    entries = config_file.read_entries(path)
    unplaced: dict[str, Any] = {"world_size": 1}
    models = [SubModel(**unplaced | entry) for entry in entries]
    owners = {model.name for model in models if not model.shares}
    for model in models:
        if model.model_index == MOST_SUB_MODELS:
            raise model.error(f"--auto places at most {MOST_SUB_MODELS} sub-models")
        if model.main_dp and model is not models[-1]:
            raise model.error("--auto sizes microbatches by the last sub-model; remove main_dp")
        if model.expert_tensor_parallel_size not in (None, model.tensor_model_parallel_size):
            raise model.error("--auto has no costs for an expert_tensor_parallel_size but TP")
        if model.shares in owners:  # whatever size the owner gets
            vars(model)["world_size"] = next(m.world_size for m in models if m.name == model.shares)
    return Config(path, tuple(models)), {entry["name"]: frozenset(entry) for entry in entries}


def entries(prediction: Prediction) -> list[dict[str, Any]]:
    """Each with the keys that are not at their defaults."""
    listed, usual = [], SubModel("", 0)
    for model in prediction.config.models:
        names = (
            field.name for field in fields(model) if field.name not in ("model_index", "source")
        )
        entry = {n: getattr(model, n) for n in names if getattr(model, n) != getattr(usual, n)}
        if model.shares:
            del entry["world_size"]
            dp = replicas(model)
            if model.span == dp // gcd(prediction.schedule.batches.samples, dp):
                del entry["span"]
        listed.append(_plain(entry))
    return listed


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def text(prediction: Prediction, launch: str) -> str:
    listed = {"model_config": entries(prediction)}
    body = yaml.safe_dump(listed, sort_keys=False, default_flow_style=None, width=96)
    return f"# Planned for: {launch}\n{body}"
