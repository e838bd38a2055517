"""Start the emulator in every process that imports torch_npu."""

import importlib

import wrapt

import tests.npu_emulator  # noqa: F401  # now, before a Megatron checkout's `tests` is on the path


@wrapt.when_imported("torch_npu")
def _start(torch_npu):
    importlib.import_module("tests.npu_emulator.runtime").start()
