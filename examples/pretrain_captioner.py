"""Train a ViT and a GPT to caption scikit-learn's handwritten digits, with Megatron's `pretrain`.

Takes Megatron's flags, and ours. See dist_train.sh for a launch line.
"""

import mindspeed_ext.megatron_adaptor  # noqa: F401

# isort: split
import dataclasses
from functools import partial

import torch
from megatron.core.enums import ModelType
from megatron.training import arguments, get_args, pretrain
from sklearn.datasets import load_digits

from mindspeed_ext import dist_train
from mindspeed_ext.demo import captioner
from mindspeed_ext.patches import release

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
VOCAB_SIZE = 128  # ASCII
HELD_OUT = 200


class Digits(torch.utils.data.Dataset):
    """Images with captions such as "seven.", which follow the positions of the patches."""

    def __init__(self, images, digits, length):
        pixels = torch.tensor(images, dtype=torch.float32) / 8 - 1
        self.patches = pixels.view(-1, 2, 4, 2, 4).transpose(2, 3).reshape(-1, 1, 4, 16)
        self.digits, self.length = digits, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        index %= len(self.digits)
        caption = bytes(captioner.PATCHES) + f"{NAMES[self.digits[index]]}.".encode()
        text = torch.tensor(list(caption.ljust(get_args().seq_length + 1, b"\0")))
        return {"vit": (self.patches[index], 1), "tokens": text[:-1], "labels": text[1:]}


def datasets(sample_counts, vp_stage=None):
    """Every rank of every sub-model reads the same samples, and uses what it needs of them."""
    data = load_digits()
    parts = slice(HELD_OUT, None), slice(HELD_OUT)
    counts = sample_counts[:2]
    train, valid = (
        Digits(data.images[part], data.target[part], count) if count else None
        for part, count in zip(parts, counts, strict=True)
    )
    return train, valid, None


def model_provider(pre_process=True, post_process=True, config=None, **_):
    """The sub-model in use, or without --dist-train both."""
    args, parts = get_args(), {}
    config = config or arguments.core_transformer_config_from_args(args)
    if not args.dist_train or dist_train.is_in_subworld("vit"):
        dense = {"num_moe_experts": None, "moe_ffn_hidden_size": None}
        vision = config if args.dist_train else dataclasses.replace(config, **dense)
        parts["vit"] = captioner.ViT(vision, pre_process, post_process)
    if not args.dist_train or dist_train.is_in_subworld("gpt"):
        sizes = VOCAB_SIZE, args.seq_length
        parts["gpt"] = captioner.gpt(config, *sizes, pre_process, post_process)
    return captioner.Captioner(parts)


def loss_func(mask, losses):
    total, count = (losses.float() * mask).sum(), mask.sum().int()
    if release.at_least("0.13"):
        return total, count, {"lm loss": torch.stack([total.detach(), count])}
    from megatron.core import parallel_state  # this release leaves the sum over replicas to us

    report = torch.stack([total.detach(), count])
    torch.distributed.all_reduce(report, group=parallel_state.get_context_parallel_group())
    count = report[1].int()
    torch.distributed.all_reduce(report, group=parallel_state.get_data_parallel_group())
    return total, count, {"lm loss": tuple(report)}


def forward_step(batches, model):
    batch = torch.utils._pytree.tree_map(lambda tensor: tensor.cuda(), next(batches))
    return model(batch), partial(loss_func, captioner.own_part(batch["labels"], 1) != 0)


def main():
    datasets.is_distributed = True
    kind = ModelType.encoder_or_decoder
    if not release.at_least("0.18"):
        return pretrain(datasets, model_provider, kind, forward_step)
    from megatron.training import argument_utils, global_vars

    config = argument_utils.pretrain_cfg_container_from_args(arguments.parse_and_validate_args())
    if not release.at_least("0.19"):
        return pretrain(config, datasets, model_provider, kind, forward_step)
    if release.at_least("0.21"):
        global_vars.set_run_config(config)
    return pretrain(config, datasets, kind, forward_step, model_provider)


if __name__ == "__main__":
    main()
