"""Run test code against the real torch_npu wheel, on a machine with neither CANN nor an NPU.

The wheel is unpacked in `<venv>/torch_npu_wheel`; everything here skips where it is not.

    @with_torch_npu                 # the test's body runs where torch_npu is imported
    def test_options():
        import torch_npu
        ...

    result = call(fn, *args)        # the same for a module-level function; values are pickled
    done = python("-c", code)       # a fresh interpreter, for what happens at import

`with_torch_npu` and `call` fork one preloaded process, so they are cheap and share no state.
`python` pays several seconds of imports each time.

Schemas, meta kernels, `ProcessGroupHCCL` and its options are real. With `npus=1`, so are
streams, generators and NPU tensors, which can be allocated and copied. Kernels and collectives
on them pass through all of torch_npu, but compute nothing; `stubs.called()` names those launched.
"""

from tests.npu_wheel.process import ROOT, call, environment, python, with_torch_npu

__all__ = ["ROOT", "call", "environment", "python", "with_torch_npu"]
