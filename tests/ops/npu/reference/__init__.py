"""CPU kernels for torch_npu's operators, written from the documentation inside its wheels.

They sit behind the wheel's real schemas, raise `Violation` on whatever that documentation rules
out, and compute in float64. Their backward passes go through the wheel's gradient operators.
"""

from tests.ops.npu.reference import attention, experts, pointwise
from tests.ops.npu.reference.registry import Violation, install

__all__ = ["Violation", "attention", "experts", "install", "pointwise"]
