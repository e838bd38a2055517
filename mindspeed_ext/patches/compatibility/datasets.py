"""Guards around Megatron's datasets, and the way into its training loop for our loader."""

import importlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy
import torch.distributed as dist

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import release
from mindspeed_ext.patching import Call, PatchSet
from mindspeed_ext.utils.collectives import failing_together

PATCHES = PatchSet()


@PATCHES.replace(
    "megatron.training.initialize._compile_dependencies",
    reason="Only the dataset helpers are needed, and wheels ship them built, without a Makefile.",
)
def build_dataset_helpers() -> None:
    build_once(release.dataset_helpers())


def build_once(library: Path) -> None:
    """Rank 0 runs the Makefile beside `library`. If that fails, every rank says why."""
    with failing_together():
        if dist.get_rank() == 0 and not library.exists():
            _make(library)
    importlib.invalidate_caches()


def _make(library: Path) -> None:
    """For this Python. The Makefile would ask `python3-config`, which a venv does not have."""
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    command = ["env", f"PATH={path}", "make", f"LIBEXT={''.join(library.suffixes)}"]
    done = subprocess.run(
        command, cwd=library.parent, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise ConfigError(
            f"cannot build Megatron's dataset helpers in {library.parent}, which needs make, a C++ "
            f"compiler and pybind11:\n{done.stderr[-2000:]}"
        )


@PATCHES.wrap(
    "megatron.core.datasets.gpt_dataset.GPTDataset._get_num_epochs",
    reason="Megatron loops forever over a split that has no tokens.",
)
def count_epochs(
    original: Call, self: Any, num_tokens_per_epoch: int, *args: Any, **kwargs: Any
) -> int:
    if num_tokens_per_epoch:
        return original(self, num_tokens_per_epoch, *args, **kwargs)
    if self.num_samples:
        raise ConfigError(
            f"the {self.index_split.name} split of {self.dataset_path} has no tokens: "
            "--split divides whole documents, so give it a larger share or add documents"
        )
    return 1


@PATCHES.wrap(
    "megatron.core.datasets.gpt_dataset.GPTDataset._build_document_sample_shuffle_indices",
    reason="The dataset helpers abort on a split without documents, even one that nothing reads.",
)
def index_empty_split(original: Call, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.num_samples or self.indices is None or len(self.indices):
        return original(self, *args, **kwargs)
    nothing = numpy.zeros(0, numpy.int32)
    return nothing, numpy.zeros((1, 2), numpy.int32), nothing  # samples lie between two rows


@PATCHES.wrap(
    "megatron.training.training.build_pretraining_data_loader",
    reason="With `--eval-iters 0`, Megatron's sampler refuses an empty split that nothing reads.",
    until="0.21",
    order=2,
)
def skip_empty_split(original: Call, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.datasets.utils import Split

    split = getattr(dataset, "index_split", getattr(dataset, "split", None))
    unread = split in (Split.valid, Split.test) and not settings.get().eval_iters
    return None if unread and len(dataset) == 0 else original(dataset, *args, **kwargs)


@PATCHES.wrap(
    "megatron.training.training.build_pretraining_data_loader",
    reason="A loader from `prepare_dataloader` continues from the checkpoint's consumed samples.",
    order=1,
)
def stream_our_loader(
    original: Call, dataset: Any, consumed_samples: int, *args: Any, **kwargs: Any
) -> Any:
    if not hasattr(dataset, "stream_from"):
        return original(dataset, consumed_samples, *args, **kwargs)
    arg = vars(settings.get()).get
    if arg("full_validation"):
        raise ConfigError("--full-validation cannot read a loader from prepare_dataloader.")
    if dataset.batch_size not in (arg("micro_batch_size"), arg("eval_micro_batch_size")):
        raise ConfigError(
            f"prepare_dataloader got batch_size {dataset.batch_size}, but Megatron counts consumed "
            f"samples by args.micro_batch_size, which is {arg('micro_batch_size')} on this rank."
        )
    return dataset.stream_from(consumed_samples)
