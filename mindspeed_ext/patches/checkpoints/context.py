"""What the steps of one load share."""

import inspect
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

from mindspeed_ext.checkpoints import index, sources
from mindspeed_ext.patches import changes, release
from mindspeed_ext.utils.flags import differences

MODULE = "megatron.training.checkpointing"
#: The flags that decide which part of each weight a rank holds.
SPLITS = {
    "TP": "tensor_model_parallel_size",
    "PP": "pipeline_model_parallel_size",
    "EP": "expert_model_parallel_size",
    "expert TP": "expert_tensor_parallel_size",
}


def policy() -> Any:
    """The checkpoint flags that Megatron goes by: from 0.21, a section of the run config."""
    from megatron.training import global_vars

    if release.has(changes.RUN_CONFIG):
        return global_vars.get_run_config().checkpoint
    return global_vars.get_args()


def is_wanted(name: str) -> bool:
    """`name` is `load_optim`, `load_rng`, `save_optim` or `save_rng`."""
    if release.has(changes.RUN_CONFIG):
        return bool(getattr(policy(), name))
    return not getattr(policy(), f"no_{name}")


def counters() -> Any:
    """The object on which the training loop keeps its counts of samples."""
    from megatron.training import global_vars

    if release.has(changes.RUN_CONFIG):
        return global_vars.get_train_state()
    return global_vars.get_args()


@dataclass
class Load:
    #: The call of `load_checkpoint`.
    call: inspect.BoundArguments
    #: Megatron's arguments.
    flags: Namespace
    source: sources.Source = sources.NOTHING
    #: The checkpoint's, as `--ckpt-format` spells it.
    format: str = ""
    contents: index.Index | None = None
    #: The checkpoint's unsharded values, such as its "args".
    common: dict[str, Any] = field(default_factory=dict)
    #: The shapes of this rank's saved weights, in the `torch` format.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: What a rescue checkpoint holds for this rank.
    rescued: Any = None
    loads_optimizer: bool = False
    restores_rng: bool = False
    #: Why the RNG state cannot be restored.
    reseed_because: str = ""
    #: Where training goes on.
    iteration: int = 0
    flops: float = 0

    @property
    def model(self) -> list[Any]:
        return list(self.call.arguments["ddp_model"])

    @property
    def optimizer(self) -> Any:
        return self.call.arguments["optimizer"]

    @property
    def scheduler(self) -> Any:
        return self.call.arguments["opt_param_scheduler"]

    @property
    def saved_flags(self) -> Any:
        return self.common.get("args") or Namespace()

    @property
    def sets_progress(self) -> bool:
        """From 0.21, a side load, such as a teacher's, leaves the job's counts alone."""
        return bool(self.call.arguments.get("restore_training_state", True))

    @property
    def resumes(self) -> bool:
        return bool(self.source) and not self.source.weights_only and self.sets_progress

    @property
    def wants_optimizer(self) -> bool:
        return self.optimizer is not None and bool(self.option("load_optim"))

    @property
    def is_strict(self) -> bool:
        """Whether a difference in weights is an error."""
        if self.format == "fsdp_dtensor" and not policy().strict_fsdp_dtensor_load:
            return False
        by_flag = policy().dist_ckpt_strictness.startswith(("assume_ok", "raise"))
        return bool(by_flag and self.call.arguments["strict"])

    def option(self, name: str) -> Any:
        """A checkpoint flag. From 0.21, the caller may overrule some."""
        parameter = self.call.signature.parameters.get(name)
        if parameter and self.call.arguments[name] is not parameter.default:
            return self.call.arguments[name]
        if name in ("load_optim", "load_rng"):
            return is_wanted(name)
        if name == "load_dir":
            name = self.call.arguments.get("load_arg", "load")
        return getattr(policy(), name, None)

    def changes(self, labelled: dict[str, str]) -> str:
        """In words, those of the flags that differ from the checkpoint's."""
        saved = {name: x for name, x in vars(self.saved_flags).items() if x is not None}
        return differences(saved, vars(self.flags), labelled)
