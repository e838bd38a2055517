"""CPU kernels for the NPU's operators, where torch has none or its own would round differently.

Those for torch_npu's fused operators are written from the documentation inside its wheels. They
raise `Violation` on whatever that rules out, and compute in float64.
"""

from tests.npu_emulator.kernels import attention, basic, experts, pointwise
from tests.npu_emulator.kernels.registry import recorded, run

__all__ = ["attention", "basic", "experts", "pointwise", "recorded", "run"]
