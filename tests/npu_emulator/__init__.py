"""An Ascend NPU that computes and counts, on a CPU.

The real torch_npu wheel runs every call: its checks, shapes, autograd, allocator and
ProcessGroupHCCL. Below it lie stub CANN libraries, whose device memory is host memory. A dispatch
mode fills in each result with a CPU kernel, and gloo serves HCCL's C API.

    python -m tests.npu_emulator --nproc-per-node 2 SCRIPT ARGS    # a job, as under torchrun
    from tests.npu_emulator.testing import on_npu, run_ranks       # a test

It shows no time, no operator's workspace and no race between compute streams.
"""


class Violation(RuntimeError):
    """A call that the documentation of torch_npu, CANN or HCCL rules out."""


def demand(condition, rule):
    if not condition:
        raise Violation(rule)
