"""Guards around Megatron's datasets."""

from collections.abc import Callable
from typing import Any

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
