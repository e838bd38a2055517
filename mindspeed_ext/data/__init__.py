"""A data loader that shards by DP rank, reshuffles each epoch and resumes anywhere."""

from mindspeed_ext.data.loader import Loader
from mindspeed_ext.data.prepare import prepare_dataloader

__all__ = ["Loader", "prepare_dataloader"]
