"""Guards around Megatron's datasets, and the way into its training loop for our loader."""

from collections.abc import Callable
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()


@PATCHES.wrap(
    "megatron.core.datasets.gpt_dataset.GPTDataset._get_num_epochs",
    reason="It loops forever over a split that has no tokens.",
)
def refuse_empty_split(original: Callable[..., int], self: Any, num_tokens_per_epoch: int) -> int:
    if num_tokens_per_epoch == 0 and self.num_samples:
        raise ConfigError(
            f"the {self.index_split.name} split of {self.dataset_path} has no tokens: "
            "--split divides whole documents, so give it a larger share or add documents"
        )
    return original(self, num_tokens_per_epoch)


@PATCHES.wrap(
    "megatron.training.training.build_pretraining_data_loader",
    reason="A loader from `prepare_dataloader` continues from the checkpoint's consumed samples.",
    order=1,
)
def stream_our_loader(original: Callable[..., Any], dataset: Any, consumed_samples: int) -> Any:
    if not hasattr(dataset, "stream_from"):
        return original(dataset, consumed_samples)
    flag = vars(settings.get()).get
    if flag("full_validation"):
        raise ConfigError("--full-validation cannot read a loader from prepare_dataloader.")
    if dataset.batch_size not in (flag("micro_batch_size"), flag("eval_micro_batch_size")):
        raise ConfigError(
            f"prepare_dataloader got batch_size {dataset.batch_size}, but Megatron counts consumed "
            f"samples by args.micro_batch_size, which is {flag('micro_batch_size')} on this rank."
        )
    return dataset.stream_from(consumed_samples)
