"""`-m benchmarks.npu.with_mindspeed SCRIPT ARGS`: run a script with MindSpeed on the emulator.

MindSpeed compiles its own C++ operators against CANN. Each gets a stand-in here that makes the same
launches and allocates the same results.
"""

import importlib
import os
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

os.environ.update(ASCEND_HOME_PATH=os.getcwd(), ATB_HOME_PATH=os.getcwd())
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
sys.modules["triton"] = None  # type: ignore[assignment]  # NVIDIA's, which torch brings along

import torch  # noqa: E402
import torch.utils.cpp_extension  # noqa: E402

home = os.environ.pop("ASCEND_HOME_PATH")  # torch_npu would look for CANN in it
import torch_npu  # noqa: E402

os.environ["ASCEND_HOME_PATH"] = home

from tests.npu_emulator import counts, memory  # noqa: E402


def one_launch(name, outputs, compute, *inputs):
    """Fill `outputs` with `compute(*inputs)`, worked out on the CPU in fp32."""
    counts.add("launches", name)
    results = compute(*(memory.on_cpu(x.detach()).float() for x in inputs))
    for output, result in zip(outputs, results, strict=True):
        memory.on_cpu(output.detach()).copy_(result)
    return outputs


def matmul_add(grad, x, total):
    def add(grad, x, total):
        return [total + grad.flatten(0, -2).T @ x.flatten(0, -2)]

    one_launch("matmul_add", [total], add, grad, x, total)


def ring_update(*tensors):
    def merge(out_a, max_a, sum_a, out_b, max_b, sum_b):
        peak = torch.maximum(max_a, max_b)
        sum_a, sum_b = sum_a * (max_a - peak).exp(), sum_b * (max_b - peak).exp()
        share = (sum_b / (sum_a + sum_b))[..., :1].permute(2, 0, 1, 3)
        a, b = (x.view(*share.shape[:3], -1) for x in (out_a, out_b))
        return a.lerp(b, share).flatten(2), peak, sum_a + sum_b

    outputs = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors[:3]]
    return one_launch("ring_attention_update", outputs, merge, *tensors[:6])


def gmm(xs, weights, bias, ends, group_type, list_type):
    options = {"group_list": ends, "split_item": 3, "group_type": group_type}
    return torch_npu.npu_grouped_matmul(xs, weights, **options)


def gmm_backward(grads, xs, weights, ends, list_type):
    d_x = gmm(grads, [weights[0].mT], [], ends, 0, list_type)
    d_weight = gmm([xs[0].T], grads, [], ends, 2, list_type)[0]
    memory.on_cpu(d_weight).nan_to_num_()  # the emulator's mark for an expert without tokens
    return d_x, [d_weight], []


def registered_gmm(original, x, weight, bias, group_list, group_type, gemm_fusion):
    """What MindSpeed registers as this operator, without the detour through the dispatcher."""
    function = importlib.import_module("mindspeed.ops.gmm").GMMFunction
    return function.apply(original, x, weight, bias, (group_list, group_type, gemm_fusion, 0, 1))


OPERATORS = SimpleNamespace(
    npu_matmul_add_fp32=matmul_add,
    npu_ring_attention_update=ring_update,
    npu_rotary_position_embedding=lambda x, cos, sin, mode: torch_npu.npu_rotary_mul(x, cos, sin),
    npu_gmm=gmm,
    npu_gmm_backward=gmm_backward,
)

if __name__ == "__main__":
    torch.utils.cpp_extension.load = lambda **_: OPERATORS
    graph = ("", ".ge_graph", ".fx2ge_converter", ".utils", ".supported_declaration", ".ge_apis")
    for module in ("", ".ge", ".core", ".core.utils", *(f".ge_concrete_graph{m}" for m in graph)):
        sys.modules[f"torchair{module}"] = MagicMock()  # only for compiled graphs
    del sys.argv[0]
    importlib.import_module("mindspeed.megatron_adaptor")
    torch.ops.mindspeed.npu_gmm = registered_gmm
    # Our run has built the dataset helpers, for this Python.
    importlib.import_module("megatron.core.datasets.utils").compile_helpers = lambda: None
    runpy.run_path(sys.argv[0], run_name="__main__")
