"""Hold the model's weights against the checkpoint's, in each format, before any is changed."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

from mindspeed_ext.checkpoints import matching
from mindspeed_ext.checkpoints.matching import Mismatch
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patches.checkpoints import formats, keys
from mindspeed_ext.patches.checkpoints.context import Load
from mindspeed_ext.patches.megatron_fixes import residuals
from mindspeed_ext.tensor_parallel_2d.flags import grid_name
from mindspeed_ext.utils.collectives import collective_error, from_all_ranks
from mindspeed_ext.utils.log import say

_VOCABULARY = ("word_embeddings.weight", "output_layer.weight", "output_layer.bias")
_HAS_GAMMA = release.has(changes.ZERO_CENTERED_GAMMA)
_MEANING = {
    "--num-attention-heads": "num_attention_heads",
    "--rotary-interleaved": "rotary_interleaved",
    "--apply-layernorm-1p": "layernorm_zero_centered_gamma" if _HAS_GAMMA else "apply_layernorm_1p",
}


def regridded(load: Load) -> str:
    """Every grid of one TP size gives a rank as many values, so Megatron notices nothing."""
    was, now = (grid_name(vars(each)) for each in (load.saved_flags, load.flags))
    return f"the layers had {was} and have {now}" if vars(load.saved_flags) and was != now else ""


def check_meaning(load: Load) -> None:
    """Under these flags the weights have the same shapes, and mean something else."""
    if change := load.changes(_MEANING):
        raise collective_error(f"cannot load {load.source.folder}: {change}")
    now, saved = vars(load.flags).get, vars(load.saved_flags).get
    was_ignored = saved(residuals.FLAG) and not saved(residuals.TAKES_EFFECT)
    if load.resumes and now(residuals.FLAG) and was_ignored:
        raise collective_error(
            f"{load.source.folder} was trained while --apply-residual-connection-post-layernorm "
            "had no effect. To go on with that model, leave the flag out."
        )


def check_torch_format(load: Load) -> None:
    """Each rank compares its own file, and no file may be left over."""
    from megatron.training.checkpointing import unwrap_model

    chunks, folder = unwrap_model(load.model), load.source.folder
    state = {
        "model" if len(chunks) == 1 else f"model{number}": chunk.state_dict_for_save_checkpoint()
        for number, chunk in enumerate(chunks)
    }
    own = matching.compare(matching.shapes_by_name(state), load.shapes)
    was_untied = getattr(load.saved_flags, "untie_embeddings_and_output_weights", False)
    if was_untied and not load.flags.untie_embeddings_and_output_weights:
        # A last stage keeps its copy of a tied embedding under this name.
        own |= Mismatch(unused=frozenset(k for k in load.shapes if k.endswith(_VOCABULARY[1])))
    listed = {path.name for path in folder.glob("mp_rank_*")}
    mismatches, read, present = zip(
        *from_all_ranks((own, formats.own_file(folder).parent.name, listed)), strict=True
    )
    unread = set().union(*present) - set(read)
    if change := f"no rank reads its {min(unread)}" if unread else regridded(load):
        raise collective_error(f"cannot load {folder}: {change}. {formats.SAME_LAYOUT}")
    _settle(load, functools.reduce(operator.or_, mismatches), by_position=True)


def check_dcp(load: Load, template: dict[str, Any]) -> None:
    """torch's own format, as stage 2 writes it. Weights that may stay random leave `template`."""
    assert load.contents is not None
    saved = {key: shape for key, shape in load.contents.shapes.items() if key.startswith("model.")}
    wanted: dict[str, tuple[int, ...]] = {}
    for shapes in from_all_ranks(matching.shapes_by_name(template)):
        wanted |= shapes
    mismatch = matching.compare(wanted, saved)
    _settle(load, mismatch, by_position=bool(mismatch.missing))
    for key in mismatch.missing:
        template["model"].pop(key.removeprefix("model."), None)


def check_torch_dist(load: Load, template: dict[str, Any], by_position: bool) -> None:
    """`template` has the checkpoint's keys. `by_position`: whether the optimizer's has none."""
    assert load.contents is not None
    own: dict[str, tuple[int, ...]] = {}
    elastic = set()
    for shard in keys.tensors(matching.model_sections(template)):
        # Of stacked layers and experts, the model has as many as its ranks ask for.
        stacked = shard.prepend_axis_num
        counts = (offset + 1 for offset in shard.global_offset[:stacked])
        _widen(own, {shard.key: (*counts, *shard.global_shape[stacked:])})
        if shard.allow_shape_mismatch:
            elastic.add(shard.key)
    wanted: dict[str, tuple[int, ...]] = {}
    for shapes, theirs in from_all_ranks((own, elastic)):
        _widen(wanted, shapes)
        elastic |= theirs
    saved = {k: shape for k, shape in load.contents.shapes.items() if not keys.is_optimizers(k)}
    rows = Mismatch()
    for key in elastic & saved.keys():
        if key.endswith(_VOCABULARY):
            rows |= _compare_vocabularies(load, key, wanted[key][0], saved[key][0])
        wanted[key] = saved[key]
    mismatch = matching.compare(wanted, saved)
    _settle(load, mismatch | rows, by_position or bool(mismatch.missing))


def _widen(shapes: dict[str, tuple[int, ...]], more: Mapping[str, tuple[int, ...]]) -> None:
    for key, shape in more.items():
        shapes[key] = tuple(map(max, shape, shapes.get(key, shape)))


def _compare_vocabularies(load: Load, key: str, rows: int, saved_rows: int) -> Mismatch:
    """Megatron cuts or pads the rows as it must. That is harmless only where they are padding."""
    from megatron.training import get_tokenizer

    if rows > saved_rows and get_tokenizer().vocab_size > saved_rows:
        return Mismatch(missing=frozenset({f"{key}[{saved_rows}:], which would be zeros"}))
    saved = vars(load.saved_flags).get
    multiple = saved("make_vocab_size_divisible_by", 1) * saved("tensor_model_parallel_size", 1)
    tokens_at_least = saved("vocab_size") or saved_rows - multiple + 1
    names = "tokenizer_type", "tokenizer_model", "vocab_file", "vocab_size"
    same_tokenizer = all(saved(name) == vars(load.flags).get(name) for name in names)
    if rows < min(saved_rows, tokens_at_least) and not same_tokenizer:
        return Mismatch(unused=frozenset({f"{key}[{rows}:]"}))
    return Mismatch()


def _settle(load: Load, mismatch: Mismatch, by_position: bool) -> None:
    """Refuse `mismatch`, or report it if the job allows it."""
    folder = load.source.folder
    if not mismatch or (load.call.arguments.get("adapter_key_filter") and load.resumes):
        return  # the base model of adapters comes from elsewhere
    if load.is_strict or mismatch.reshaped:
        raise collective_error(f"cannot load {folder}: {mismatch}. {mismatch.advice}")
    if load.loads_optimizer and by_position:
        raise collective_error(
            f"cannot load the optimizer's state from {folder}: {mismatch}. "
            "To give that state up, pass --no-load-optim."
        )
    say(f"Loading only part of {folder}: {mismatch}. Weights that it lacks stay untrained.")
