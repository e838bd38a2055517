"""What only some ranks find missing from a checkpoint stops all of them, by name."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from mindspeed_ext.checkpoints import index
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.checkpoints.refusals import from_all_ranks, is_strict, refuse_any
from mindspeed_ext.patches.checkpoints.resharding import LOADERS
from mindspeed_ext.patches.checkpoints.saving import MODULE
from mindspeed_ext.patching import PatchSet, bind

PATCHES = PatchSet()
_LENIENT = "To go on with their initial values, pass --dist-ckpt-strictness log_all."
#: During `load_checkpoint`: the optimizer, and the weights that this rank has not been given.
_optimizer: ContextVar[Any] = ContextVar("optimizer", default=None)
_missing: ContextVar[set[str] | None] = ContextVar("missing", default=None)
#: During `dist_checkpointing.load`.
_contents: ContextVar[index.Index | None] = ContextVar("contents", default=None)


@contextlib.contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@PATCHES.wrap(
    f"{MODULE}.load_checkpoint",
    reason="From 0.16 it retries a failed load leniently, and leaves missing weights as they were.",
)
def note_missing_weights(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.training.checkpointing import unwrap_model

    given = bind(original, args, kwargs).arguments
    missing: set[str] = set()

    def note(module: Any, keys: Any) -> None:
        missing.update(dict(module.named_parameters()).keys() & keys.missing_keys)
        keys.missing_keys[:] = [key for key in keys.missing_keys if key not in missing]

    with contextlib.ExitStack() as stack:
        stack.enter_context(_holding(_optimizer, given["optimizer"]))
        if given["strict"] and is_strict() and not given.get("adapter_key_filter"):
            stack.enter_context(_holding(_missing, missing))
            for chunk in unwrap_model(given["ddp_model"]):
                stack.enter_context(chunk.register_load_state_dict_post_hook(note))
        return original(*args, **kwargs)


@PATCHES.wrap(
    f"{MODULE}.fix_query_key_value_ordering",
    reason="Every rank calls it between loading the model and loading the optimizer.",
    when=lambda: _missing.get() is not None,
)
def refuse_missing_weights(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if missing := set().union(*from_all_ranks(_missing.get())):
        raise ConfigError(
            f"the checkpoint lacks {len(missing)} of the model's weights, such as {min(missing)}. "
            "Transformer Engine's layers name some weights differently in `--ckpt-format torch`. "
            + _LENIENT
        )
    return original(*args, **kwargs)


@PATCHES.wrap(
    f"{MODULE}.get_distributed_optimizer_checkpoint_name",
    reason="One replica reads this file, and the others wait for it.",
    when=lambda: _optimizer.get() is not None,
)
def refuse_missing_moments(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    name, optimizer = original(*args, **kwargs), _optimizer.get()
    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    groups = [getattr(p, "data_parallel_group", None) for p in parts if not p.is_stub_optimizer]
    reads = any(group is not None and group.rank() == 0 for group in groups)
    advice = "To give up the optimizer's state, pass --no-load-optim."
    refuse_any(f"{name} is missing. {advice}" if reads and not Path(name).exists() else None)
    return name


@PATCHES.wrap(LOADERS[0], reason="Its validation is not told which checkpoint it is for.")
def note_contents(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _holding(_contents, index.read(bind(original, args, kwargs).arguments["checkpoint_dir"])):
        return original(*args, **kwargs)


@PATCHES.wrap(
    "megatron.core.dist_checkpointing.validation.validate_integrity_and_strict_load",
    reason="A tensor that the checkpoint lacks is an error only on the ranks that ask for it.",
    when=lambda: _contents.get() is not None,
)
def refuse_missing_tensors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    given, contents = bind(original, args, kwargs).arguments, _contents.get()
    if contents and given["strict"].value == "assume_ok_unexpected":
        shards = (shard for rank in given["global_metadata"] or () for shard in rank)
        asked = {shard.key for shard in shards if isinstance(shard, ShardedTensor)}
        if missing := asked - contents.shapes.keys():
            weights = {key for key in missing if "optimizer." not in key}
            advice = _LENIENT if weights else "To give up the optimizer, pass --no-load-optim."
            raise ConfigError(
                f"the checkpoint lacks {len(weights or missing)} of the job's tensors, "
                f"such as {min(weights or missing)}. {advice}"
            )
    return original(*args, **kwargs)
