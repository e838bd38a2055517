"""Choosing the device on a host where torch_npu is installed."""

import pytest

from tests.npu_emulator.testing import python

pytestmark = pytest.mark.lane

REPORT = """
import mindspeed_ext.megatron_adaptor
import sys, torch
print(torch.empty(1, device="cuda").device.type, "torch_npu" in sys.modules)
"""


@pytest.mark.parametrize(
    ("host", "why"),
    [
        ({"with_cann": False}, "libhccl.so"),
        ({"npus": 0}, "finds no usable NPU"),
        ({"npus": 1, "ASCEND_HOME_PATH": "/no/such/cann"}, "/no/such/cann"),
    ],
    ids=["no CANN", "no device", "broken CANN"],
)
def test_an_unusable_npu_stops_the_job_and_says_why(host, why):
    done = python("-c", REPORT, **host)
    message = done.stderr.rpartition("ConfigError: ")[2]
    assert done.returncode == 1
    assert why in message
    assert "MINDSPEED_EXT_DEVICE=cpu" in message


def test_the_cpu_can_be_chosen_although_torch_npu_breaks_import_torch():
    assert "torch_npu" in python("-c", "import torch", with_cann=False).stderr
    done = python("-c", REPORT, with_cann=False, MINDSPEED_EXT_DEVICE="cpu")
    assert done.stdout.split() == ["cpu", "False"], done.stderr


@pytest.mark.slow
@pytest.mark.long
def test_a_usable_npu_is_chosen_by_itself():
    done = python("-c", REPORT, npus=1)
    assert done.stdout.split()[-2:] == ["npu", "True"], done.stderr
    assert "transfer_to_npu" not in done.stderr
