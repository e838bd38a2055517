"""The sub-models of a job, as its file lists them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mindspeed_ext.errors import ConfigError

#: The keys that are sizes, under the names of Megatron's arguments.
DEGREES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)
FROZEN_AHEAD = 8


@dataclass(frozen=True)
class SubModel:
    name: str
    world_size: int
    model_index: int = 0
    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    context_parallel_size: int = 1
    expert_model_parallel_size: int = 1
    expert_tensor_parallel_size: int | None = None
    #: The later sub-model, its owner, on whose ranks it runs.
    shares: str | None = None
    #: How many of the job's microbatches make one of its own. See `batches`.
    span: int | None = None
    run_ahead: int | None = None
    forward_only: bool = False
    main_dp: bool = False
    inputs: tuple[str, ...] = ()
    #: Options by group name, as in the file of `--hccl-config`.
    hccl: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Megatron's arguments for the model's shape, where they differ from the command line's.
    args: dict[str, Any] = field(default_factory=dict)
    #: What it costs, as far as `args` does not tell. See `costs`.
    cost: dict[str, Any] = field(default_factory=dict)
    #: The file and line of its entry.
    source: str = ""

    @property
    def degrees(self) -> dict[str, Any]:
        """Its sizes, as `TransformerConfig` and `initialize_model_parallel` take them."""
        return {name: getattr(self, name) for name in DEGREES}

    @property
    def ahead(self) -> int:
        """How many of its own microbatches it may run before the first of them is needed."""
        return self.run_ahead or (FROZEN_AHEAD if self.forward_only else 1)

    def error(self, message: object) -> ConfigError:
        return ConfigError(f"{self.source}: sub-model '{self.name}': {message}")

    @property
    def arguments(self) -> dict[str, Any]:
        """Megatron's arguments that this entry sets."""
        own = {"world_size": self.world_size, **self.degrees, **self.args}
        if "num_query_groups" in own:  # Megatron reads it only under this flag
            own["group_query_attention"] = own["num_query_groups"] is not None
        return own

    def check_experts(self, experts: int | None) -> None:
        if (ep := self.expert_model_parallel_size) > 1 and not experts:
            raise self.error(
                f"expert_model_parallel_size is {ep}, but it has no experts; "
                "set num_experts under args, or pass --num-experts"
            )

    @contextmanager
    def blamed(self, *kinds: type[Exception]) -> Iterator[None]:
        """Name this entry in a ConfigError, or an error of `kinds`, raised inside."""
        caught: tuple[type[Exception], ...] = (ConfigError, *kinds)
        try:
            yield
        except caught as error:
            raise self.error(str(error) or repr(error)) from error


@dataclass(frozen=True)
class Config:
    """Sub-models in rank order; the last computes the loss. Building one checks the graph."""

    path: str
    models: tuple[SubModel, ...]

    def __post_init__(self) -> None:
        earlier: dict[str, SubModel] = {}
        for model in self.models:
            if model.name.lower() in map(str.lower, earlier):  # as folders may ignore case
                raise model.error("name is taken by an earlier sub-model")
            self._check_inputs(model, earlier)
            self._check_sharing(model)
            earlier[model.name] = model
        for model in self.models[:-1]:
            if not self.consumers(model):
                raise model.error(
                    "no sub-model lists it under inputs, and only the last one computes a loss"
                )
        first, *others = [model for model in self.models if model.main_dp] or [self.last]
        if others:
            raise others[0].error(f"main_dp is already set on '{first.name}'")
        for model in (first, self.last):
            if (model.span or 1) > 1:
                raise model.error("span is for sub-models that have neither main_dp nor the loss")

    def _check_sharing(self, model: SubModel) -> None:
        if model.run_ahead and not (model.shares or model.forward_only):
            raise model.error("run_ahead needs forward_only or shares")
        if model.shares is None:
            return
        owners = {m.name: m for m in self.models[model.model_index + 1 :] if not m.shares}
        if model.shares not in owners:
            raise model.error(
                f"shares: {model.shares!r} is not a later sub-model with ranks of its own "
                f"(those: {', '.join(owners) or 'none'})"
            )
        if model.world_size != (size := owners[model.shares].world_size):
            raise model.error(
                f"it shares all {size} ranks of '{model.shares}', so leave out its world_size"
            )

    @staticmethod
    def _check_inputs(model: SubModel, earlier: dict[str, SubModel]) -> None:
        for name in model.inputs:
            if name not in earlier:
                known = ", ".join(earlier) or "none"
                raise model.error(f"inputs: {name!r} is not an earlier sub-model (those: {known})")
            if model.inputs.count(name) > 1:
                raise model.error(f"inputs: {name!r} is listed twice")
            if model.forward_only and not earlier[name].forward_only:
                raise model.error(
                    f"forward_only would cut off the gradient of its input '{name}'. To freeze "
                    "only its weights, set their requires_grad to False."
                )

    @property
    def last(self) -> SubModel:
        return self.models[-1]

    @property
    def main(self) -> SubModel:
        """The sub-model to which the micro-batch size refers."""
        return next((model for model in self.models if model.main_dp), self.last)

    def named(self, name: str) -> SubModel:
        for model in self.models:
            if model.name == name:
                return model
        known = ", ".join(model.name for model in self.models)
        raise ConfigError(f"{self.path} has no sub-model {name!r}; it has {known}.")

    def consumers(self, model: SubModel) -> list[SubModel]:
        return [other for other in self.models if model.name in other.inputs]

    def ranks(self, model: SubModel) -> range:
        owner = self.named(model.shares) if model.shares else model
        first = sum(
            other.world_size for other in self.owners if other.model_index < owner.model_index
        )
        return range(first, first + model.world_size)

    @property
    def owners(self) -> list[SubModel]:
        """The sub-models with ranks of their own."""
        return [model for model in self.models if not model.shares]

    def at(self, rank: int) -> SubModel:
        """The sub-model that owns `rank`."""
        return self.local_models(rank)[-1]

    def local_models(self, rank: int) -> list[SubModel]:
        """The sub-models that run on `rank`; their owner is the last."""
        self.check_world(rank + 1, at_most=True)
        return [model for model in self.models if rank in self.ranks(model)]

    def job_wide(self, values: dict[str, Any]) -> dict[str, Any]:
        """For the rulebook: those of the job's arguments that no sub-model replaces."""
        replaced = {name for model in self.models for name in model.arguments}
        kept = {name: value for name, value in values.items() if name not in replaced}
        return kept | {"has_colocated": any(model.shares for model in self.models)}

    def check_world(self, world_size: int, at_most: bool = False) -> None:
        total = self.ranks(self.last).stop
        if world_size > total or (world_size < total and not at_most):
            terms = " + ".join(f"{model.name} {model.world_size}" for model in self.owners)
            raise ConfigError(
                f"{self.path}: world_size adds up to {terms} = {total}, "
                f"but the job has {'at least ' if at_most else ''}{world_size} ranks."
            )
