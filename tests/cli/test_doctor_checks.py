"""The doctor's judgements, one at a time."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext import ops
from mindspeed_ext.doctor import collectives, environment, operators
from tests.npu_emulator import kernels, testing
from tests.ranks import run_ranks


def failed(findings):
    return {finding.subject for finding in findings if finding.level == "problem"}


@pytest.mark.parametrize(
    ("torch_file", "npu_version", "device", "levels"),
    [
        ({"__version__": "2.7.1+cpu"}, "2.7.1.post4", "npu", ["ok", "ok"]),
        ({"__version__": "2.7.1+cpu"}, "2.8.0rc1", "npu", ["ok", "problem"]),
        ({"__version__": "2.7.1+cpu"}, "2.8.0", "cpu", ["ok", "warning"]),
        ({"__version__": "2.7.1+cu126", "cuda": "12.6"}, "2.7.1", "npu", ["warning", "ok"]),
        ({"__version__": "2.7.1+cpu"}, None, "npu", ["ok", "problem"]),
        ({}, "2.7.1", "npu", ["problem"]),
    ],
)
def test_torch_and_torch_npu_must_pair(torch_file, npu_version, device, levels):
    npu_file = {"__version__": npu_version} if npu_version else {}
    assert [f.level for f in environment.torch_findings(torch_file, npu_file, device)] == levels


def test_the_tested_range_of_torch_is_named_here_and_in_the_readme():
    tested = " to ".join(environment.TESTED_TORCH)
    levels = {"2.6.0": "warning", "2.7.1+cpu": "ok", "2.16.3": "ok", "3.0.0a0+git1": "warning"}
    for version, level in levels.items():
        finding, _ = environment.torch_findings({"__version__": version}, {}, "cpu")
        assert finding.level == level and finding.detail.endswith(tested)
    assert f"torch {tested}" in (Path(__file__).parents[2] / "README.md").read_text()


def test_megatron_releases():
    levels = [environment.megatron(version).level for version in ("0.9.0", "0.12.1", "0.14.0")]
    assert levels == ["problem", "ok", "warning"]


def test_cann_is_found_through_its_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path / "opp"))
    assert environment.cann("npu").detail.startswith("ASCEND_OPP_PATH names no folder")
    (tmp_path / "opp").mkdir()
    assert environment.cann("npu").level == "warning"
    (tmp_path / "aarch64-linux").mkdir()
    info = tmp_path / "aarch64-linux" / "ascend_toolkit_install.info"
    info.write_text("package_name=toolkit\nversion=8.3.RC1\ninnerversion=V100\n")
    assert environment.cann("npu") == ("ok", "CANN", f"8.3.RC1 in {tmp_path}")


@pytest.mark.parametrize(
    ("device", "variables", "flagged"),
    [
        ("cuda", {}, {"CUDA_DEVICE_MAX_CONNECTIONS": "warning"}),
        ("cuda", {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, {}),
        ("npu", {"HCCL_BUFFSIZE": "64"}, {}),
        ("npu", {"HCCL_BUFFSIZE": "64M"}, {"HCCL_BUFFSIZE": "problem"}),
        ("npu", {"HCCL_CONNECT_TIMEOUT": "60"}, {"HCCL_CONNECT_TIMEOUT": "problem"}),
        ("npu", {"HCCL_EXEC_TIMEOUT": "3600", "TASK_QUEUE_ENABLE": "2"}, {}),
        ("npu", {"TASK_QUEUE_ENABLE": "on"}, {"TASK_QUEUE_ENABLE": "problem"}),
        ("npu", {"ASCEND_LAUNCH_BLOCKING": "1"}, {"ASCEND_LAUNCH_BLOCKING": "warning"}),
        ("npu", {"CUDA_VISIBLE_DEVICES": "0"}, {"ASCEND_RT_VISIBLE_DEVICES": "warning"}),
    ],
)
def test_variables(device, variables, flagged, monkeypatch):
    monkeypatch.setattr(os, "environ", variables | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    findings = environment.variables(device)
    assert {f.subject: f.level for f in findings if f.level != "ok"} == flagged


def check_with_wrong_operators():
    attention = ops.attention
    ops.attention = lambda *args, window=None, **options: attention(
        *args, window=window and (-1, window[1]), **options
    )
    ops.rms_norm = lambda x, weight, eps: x * weight * torch.nan
    ops.adamw = None
    return failed(operators.check())


def test_a_dropped_option_a_nan_and_an_exception_are_each_reported():
    wrong = {
        f"{op} ({t})"
        for op in ("attention, window", "attention, ring with a window", "rms_norm")
        for t in ("float32", "bfloat16")
    }
    assert run_ranks(check_with_wrong_operators, 1) == [wrong | {"adamw (float32)"}]


def check_with_a_lost_broadcast():
    dist.broadcast = lambda *args: None
    return failed(collectives.check())


def test_a_collective_that_does_nothing_is_reported():
    assert run_ranks(check_with_a_lost_broadcast, 2) == [{"broadcast"}, set()]


def check_collectives():
    return list(collectives.check())


def test_one_rank_runs_all_but_send_and_receive():
    (findings,) = run_ranks(check_collectives, 1)
    assert [f.subject for f in findings if f.level != "ok"] == ["send and receive"]


def self_test():
    with kernels.recorded() as calls:
        assert not failed([*operators.check(), *collectives.check()])
    assert {call.sparse_mode for call in calls["npu_fusion_attention"]} == {0, 1, 3, 4}
    return set(calls)


@pytest.mark.lane
def test_the_self_test_passes_on_emulated_npus_and_reaches_every_operator_that_we_call():
    source = "".join(path.read_text() for path in Path(ops.__file__).parent.glob("npu/*.py"))
    for called in testing.run_ranks(self_test, 2):
        assert set(re.findall(r"torch\.ops\.npu\.(\w+)", source)) <= called
