import os
import sys
from pathlib import Path

from hypothesis import settings

# Tests run on the CPU wherever they are, unless another device is asked for.
os.environ.setdefault("MINDSPEED_EXT_DEVICE", "cpu")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The hub's HTTP client passes this to poll(), which overflows above 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A checkout's Megatron takes the place of the installed one, here and in every child process.
if checkout := os.environ.get("MEGATRON_LM"):
    ours = str(Path(__file__).parents[1])  # first: the checkout has a `tests` package too
    sys.path[:0] = [ours, checkout]
    os.environ["PYTHONPATH"] = os.pathsep.join([ours, checkout])
