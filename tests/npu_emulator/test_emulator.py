"""The emulator computes, counts, and refuses what the hardware would."""

import json
import os
import signal

import pytest
import torch
import torch.distributed as dist

from tests.npu_emulator import counts
from tests.npu_emulator.testing import call, on_npu, run_ranks, torchrun
from tests.ranks import RankError

pytestmark = pytest.mark.lane


def divide(by):
    return 1 / by


def die():
    os._exit(3)


def test_failures_reach_the_test():
    with pytest.raises(pytest.fail.Exception, match="ZeroDivisionError"):
        call(divide, 0)
    with pytest.raises(pytest.fail.Exception, match="exit code 3"):
        call(die)


@on_npu
def test_it_counts_launches_waits_slow_operators_and_bytes():
    x = torch.arange(1024.0).npu()
    whole_numbers = x.long()
    with counts.counting() as counted:
        assert (x * x).sum().item() == pytest.approx(1023 * 1024 * 2047 / 6)
    assert [counted.total(kind) for kind in ("launches", "synchronisations")] == [2, 1]
    assert x.nbytes <= counted.total("peak bytes") < x.nbytes + 200
    assert not counted.slow_sizes
    with counts.counting() as counted:
        whole_numbers.sort()
    assert counted.slow_sizes == {"sort (AICPU)": 1024}


@on_npu
def test_a_fork_does_not_inherit_pinned_memory():
    def exit_code_of_reading(tensor):
        if not (pid := os.fork()):
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            os._exit(int(tensor.numpy().sum()))
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert exit_code_of_reading(torch.ones(3)) == 3
    assert exit_code_of_reading(torch.ones(3).pin_memory()) == -signal.SIGSEGV


def two_sends_in_a_batch():
    operation = dist.irecv if dist.get_rank() else dist.isend
    batch = [dist.P2POp(operation, torch.ones(2).npu(), 1 - dist.get_rank()) for _ in range(2)]
    dist.batch_isend_irecv.__wrapped__(batch)


def unequal_sizes():
    dist.all_reduce(torch.ones(1 + dist.get_rank()).npu())


def both_send_first():
    os.environ["HCCL_EXEC_TIMEOUT"] = "1"
    tensor, peer = torch.ones(2).npu(), 1 - dist.get_rank()
    dist.send(tensor, peer)
    dist.recv(tensor, peer)


@pytest.mark.parametrize(
    ("program", "rule"),
    [
        (two_sends_in_a_batch, "at most one send"),
        (unequal_sizes, "ranks differ"),
        (both_send_first, "did not answer"),
    ],
)
def test_hccls_rules_hold(program, rule):
    with pytest.raises(RankError, match=rule):
        run_ranks(program, 2)


JOB = """
import mindspeed_ext.megatron_adaptor
import sys, torch
from mindspeed_ext import ops

torch.cuda.set_device(int(__import__("os").environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
total = ops.swiglu(torch.full((1, 2), 20.0, device="cuda"))
torch.distributed.all_reduce(total)
print(f"{sys.argv[1]} {total.device.type} {total.item():.0f}")
"""


@pytest.mark.slow
def test_the_command_line_starts_a_job_and_writes_counts_by_line(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    done = torchrun(2, "--counts", tmp_path, "--count", "mindspeed_ext.ops.swiglu", script, "--sum")
    assert (done.returncode, done.stdout.count("--sum npu 800")) == (0, 2), done.stdout
    ((amount, line, what),) = json.loads((tmp_path / "rank1.json").read_text())["lines"]["launches"]
    assert (amount, line.partition(":")[0]) == (1, "mindspeed_ext/ops/npu/pointwise.py")
    assert "SwiGlu" in what
