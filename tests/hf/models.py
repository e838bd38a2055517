"""Tiny random Hugging Face models, and their passage through Megatron's schedule."""

from mindspeed_ext import megatron_adaptor  # isort: split

import copy

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

from mindspeed_ext.parity import batch

VOCABULARY, LENGTH = 67, 16  # a prime, so that every tensor-parallel size pads it
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 64,
    "rope_theta": 50.0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 3.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
MODELS = {
    "llama": {
        "head_dim": 8,
        "tie_word_embeddings": True,
        "rope_scaling": {"rope_type": "llama3", "factor": 4.0, **LLAMA3},
    },
    "llama-biases": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "qwen2": {"rope_scaling": YARN, **WINDOW, "max_window_layers": 0},
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "qwen3-some_windows": {"head_dim": 8, **WINDOW, "max_window_layers": 1},
    "mixtral": {"num_local_experts": 4, "sliding_window": 6},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 24, "mlp_only_layers": [2]},
    "qwen3_moe": {**EXPERTS, "head_dim": 8, "norm_topk_prob": True, "decoder_sparse_step": 2},
}


def config(name, **changes):
    from transformers import AutoConfig

    return AutoConfig.for_model(name.split("-")[0], **copy.deepcopy(SMALL | MODELS[name] | changes))


def write(name, folder, **options):
    """Norms and biases are random too, so that none can be swapped or dropped unseen."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config(name)).eval()
    for key, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in key), 0.2)
    model.save_pretrained(folder, **options)
    return model


def read(folder):
    """transformers' own model, which must find every weight and no other."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def tensors(folder):
    from safetensors.torch import load_file

    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def text():
    return torch.randint(VOCABULARY, (2, LENGTH + 1), generator=torch.Generator().manual_seed(1))


def make_groups(flags=None, **sizes):
    """Megatron only forgets its old groups, whose threads would go on competing for the CPU."""
    parallel_state.destroy_model_parallel()
    for group in list(torch.distributed.distributed_c10d._world.pg_map)[1:]:
        torch.distributed.destroy_process_group(group)
    megatron_adaptor.configure(**flags or {})
    parallel_state.initialize_model_parallel(
        **{f"{axis}_parallel_size": size for axis, size in sizes.items()}
    )


def run(model, rows, labelled, forward_only=True):
    """Each row is a microbatch. The last stage gets its logits, or if `labelled` its losses."""
    length = rows.shape[1] - 1
    positions = torch.arange(length)[None]

    def step(remaining, chunk):
        row = next(remaining)[None]
        whole = {"tokens": row[:, :-1], "labels": row[:, 1:], "position_ids": positions}
        mine = batch.this_ranks_part(whole)
        labels = mine["labels"].contiguous() if labelled else None

        def reduce(output):
            joined = output.new_zeros(1, length, *output.shape[2:])
            joined[:, mine["position_ids"][0]] = output.detach()
            torch.distributed.all_reduce(joined, group=parallel_state.get_context_parallel_group())
            total, count, _ = batch.loss(rows := output.flatten(1), torch.ones_like(rows), 0)
            return total, count, {"output": joined}

        return chunk(mine["tokens"], mine["position_ids"], None, labels=labels), reduce

    reports = get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=[iter(rows) for _ in model],
        model=model,
        num_microbatches=len(rows),
        seq_length=length,
        micro_batch_size=1,
        forward_only=forward_only,
    )
    return torch.cat([report["output"] for report in reports]) if reports else None


def logits(model, rows):
    with torch.no_grad():
        mine = run(model, rows, labelled=False)
    if mine is None:
        return None
    group = parallel_state.get_tensor_model_parallel_group()
    shares = [torch.empty_like(mine) for _ in range(group.size())]
    torch.distributed.all_gather(shares, mine, group)
    return torch.cat(shares, dim=-1)


def token_losses(scores, rows):
    """In fp64: torch's fp32 sum over a real vocabulary is off by 1e-4."""
    scores = scores.double().transpose(1, 2)
    return torch.nn.functional.cross_entropy(scores, rows[:, 1:], reduction="none").float()


def write_tokenizer(folder):
    """Its words are w00, w01 and so on, and its special tokens are not the config's."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n:02}": n for n in range(VOCABULARY)}, "w00"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"bos_token": "w11", "eos_token": "w12", "pad_token": "w13"}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def fine_tune(model, batches, optimizer, clip=None):
    """transformers' own training, as the oracle. Returns the losses."""
    losses = []
    for rows in batches:
        optimizer.zero_grad()
        loss = token_losses(model(rows[:, :-1]).logits, rows).mean()
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
    return losses
