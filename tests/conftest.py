import os

from hypothesis import settings

# Tests run on the CPU wherever they are, unless another device is asked for.
os.environ.setdefault("MINDSPEED_EXT_DEVICE", "cpu")
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
