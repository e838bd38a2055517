"""Train a tiny GPT under a layout, and hold it against the same model in one process."""

from mindspeed_ext.parity.compare import TOLERANCE, Report, compare
from mindspeed_ext.parity.job import Job

__all__ = ["TOLERANCE", "Job", "Report", "compare"]
