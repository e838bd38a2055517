"""Join the stub libraries, in a process that has imported torch_npu, to their Python halves."""

import atexit
import contextlib
import ctypes
import os
import threading
import traceback

import torch
import wrapt

from tests.npu_emulator import Violation, counts, dispatch, hccl, streams

_cann = ctypes.CDLL("libascendcl.so")
_served = {**vars(dispatch), **vars(streams), **vars(hccl)}
_until_exit = contextlib.ExitStack()


@ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long))
def _hook(name, arguments):
    """An error comes out of torch_npu as a RuntimeError with CANN's last message."""
    try:
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            _served[name.decode()](*arguments[:10])
    except BaseException as error:
        if not isinstance(error, Violation):
            traceback.print_exc()
        _cann.set_error(f"{name.decode()}: {error}".encode())
        return 1
    return 0


def _in_each_thread(run, thread, args, kwargs):
    with dispatch.active():
        return run(*args, **kwargs)


def start():
    _cann.set_hook(_hook)
    _until_exit.callback(_cann.set_hook, None)  # torch_npu makes calls while Python shuts down
    _until_exit.enter_context(dispatch.active())
    atexit.register(_until_exit.close)
    wrapt.wrap_function_wrapper(threading.Thread, "_bootstrap_inner", _in_each_thread)
    if target := os.environ.get("NPU_EMULATOR_COUNT"):
        module, _, name = target.rpartition(".")
        wrapt.register_post_import_hook(
            lambda loaded: wrapt.wrap_function_wrapper(loaded, name, counts.write_each_call), module
        )
