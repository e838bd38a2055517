"""The language-model loss."""

from typing import Any

import torch

from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()


@PATCHES.wrap(
    "megatron.core.models.common.language_module.language_module.LanguageModule"
    ".compute_language_model_loss",
    reason="The loss takes gathered logits for one rank's shard of the vocabulary.",
)
def loss_of_own_shard(original: Call, model: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.parallel_state import get_tensor_model_parallel_group

    call = bind(original, (model, *args), kwargs)
    logits = call.arguments["logits"]
    if logits.shape[-1] == getattr(model, "vocab_size", None):
        group = getattr(model, "tp_group", None) or get_tensor_model_parallel_group()
        # The gather's backward pass keeps just this part. The stock loss overwrites its input.
        if group.size() > 1 or not model.parallel_output:
            call.arguments["logits"] = logits.chunk(group.size(), -1)[group.rank()].clone()
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(
    "megatron.core.tensor_parallel.layers.ColumnParallelLinear.forward",
    reason="The output layer asserts against gathering logits under sequence parallelism.",
    until="0.16",
)
def gather_whole_sequence(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    layer, asked = args[0], kwargs.get("runtime_gather_output")
    if not (layer.sequence_parallel and (layer.gather_output if asked is None else asked)):
        return original(*args, **kwargs)
    output, bias = original(*args, **kwargs | {"runtime_gather_output": False})
    return gather_from_tensor_model_parallel_region(output), bias


@PATCHES.wrap(
    "megatron.core.pipeline_parallel.schedules.forward_step",
    reason="A microbatch with no counted token is divided by zero.",
    until="0.15",
)
def count_at_least_one_token(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    given, forward = call.arguments, call.arguments["forward_step_func"]
    if given["config"].calculate_per_token_loss or given["collect_non_loss_data"]:
        return original(*args, **kwargs)

    def forward_step(*args: Any) -> tuple[Any, Call]:
        output, loss_func = forward(*args)

        def clamped(output: Any) -> Any:
            results = loss_func(output)
            if len(results) != 3:
                return results
            loss, tokens, report = results
            return loss, torch.as_tensor(tokens).clamp(min=1), report

        return output, clamped

    given["forward_step_func"] = forward_step
    return original(*call.args, **call.kwargs)
