"""`mindspeed-ext doctor`, as a user runs it."""

import os
import re
import subprocess
import sys

import pytest

from mindspeed_ext.patches import release
from tests.npu_emulator import host, testing

COMMAND = ["-m", "mindspeed_ext", "doctor"]

WRONG_BACKWARD = """
import wrapt

@wrapt.when_imported("mindspeed_ext.ops.portable")
def plant(portable):
    right = portable.swiglu
    portable.swiglu = lambda x: right(x + 0.1 * (x - x.detach()))
"""

MISSING_TARGET = """
import wrapt

@wrapt.when_imported("mindspeed_ext.patches.compatibility.kernels")
def plant(kernels):
    kernels.PATCHES.wrap("megatron.core.timers.gone", reason="")(print)
"""

ABORT = """
import os, wrapt

wrapt.when_imported("mindspeed_ext.megatron_adaptor")(lambda module: os.abort())
"""


def doctor(*flags, **variables):
    command, env = [sys.executable, *COMMAND, *flags], os.environ | variables
    return subprocess.run(command, env=env, cwd=host.ROOT, capture_output=True, text=True)


def planted(code, folder):
    """Variables under which every Python process runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


def rows(done):
    """The report as {subject: (level, detail)}."""
    found = re.findall(r"^  (ok|warning|problem) +(\S.*?)  +(.*)$", done.stdout, re.MULTILINE)
    return {subject: (level, detail) for level, subject, detail in found}


def problems(done):
    return {
        subject: detail for subject, (level, detail) in rows(done).items() if level == "problem"
    }


@pytest.mark.lane
def test_a_sound_installation_passes_the_self_test():
    done = doctor("--self-test")
    assert done.returncode == 0, done.stdout + done.stderr
    report = rows(done)
    assert report["cpu"] == ("ok", "backend gloo")
    assert report["megatron-core"] == ("ok", release.version())
    assert report["megatron.core.transformer.mlp.MLP.forward"][1].startswith("active")
    assert report["attention, packed (bfloat16)"][0] == "ok"
    assert report["batch_isend_irecv"] == ("ok", "exact on two ranks")
    assert "waiting for import" not in done.stdout


def test_the_self_test_catches_a_wrong_gradient(tmp_path):
    done = doctor("--self-test", **planted(WRONG_BACKWARD, tmp_path))
    assert done.returncode == 1
    assert set(problems(done)) == {"swiglu (float32)", "swiglu (bfloat16)"}


@pytest.mark.slow
@pytest.mark.long
def test_a_missing_target_is_a_problem(tmp_path):
    done = doctor(**planted(MISSING_TARGET, tmp_path))
    assert done.returncode == 1
    assert "cannot patch megatron.core.timers.gone" in "".join(problems(done).values())


@pytest.mark.slow
@pytest.mark.long
def test_the_report_survives_an_abort(tmp_path):
    done = doctor(**planted(ABORT, tmp_path))
    assert done.returncode == 1
    assert list(problems(done)) == ["the remaining checks"]
    assert rows(done)["torch"][0] == "ok"


@pytest.mark.slow
@pytest.mark.long
def test_an_unknown_device_is_a_problem():
    done = doctor(MINDSPEED_EXT_DEVICE="tpu")
    assert done.returncode == 1
    assert "names no device" in problems(done)["device"]


@pytest.mark.lane
def test_without_cann_it_says_why_and_reports_the_rest():
    done = testing.python(*COMMAND, with_cann=False, ASCEND_HOME_PATH="")
    assert done.returncode == 1
    assert set(problems(done)) == {"device", "CANN"}
    assert "libhccl.so" in problems(done)["device"]
    assert rows(done)["torch_npu"][0] == "ok"
    assert rows(done)["megatron.core.transformer.mlp.MLP.forward"][1].startswith("active")


@pytest.mark.slow
@pytest.mark.long
def test_on_an_npu_it_lists_the_npu_patches():
    report = rows(testing.python(*COMMAND, npus=1))
    assert report["npu"] == ("ok", "1 x Ascend910B1, backend hccl")
    assert report["megatron.core.utils.StragglerDetector.configure"] == ("ok", "active (ascend)")
