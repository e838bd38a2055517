"""Import torch_npu once, then run each function that arrives on a socket in a fork."""

import importlib
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from mindspeed_ext import device

TIME_LIMIT_S = 300


def _outcome(request):
    try:
        module, name, args, kwargs = pickle.loads(request)
        fn = getattr(importlib.import_module(module), name)
        return pickle.dumps((True, getattr(fn, "npu_body", fn)(*args, **kwargs)))
    except BaseException:
        return pickle.dumps((False, traceback.format_exc()))


def _in_fork(request):
    read, write = os.pipe()
    pid = os.fork()
    if pid == 0:
        signal.alarm(TIME_LIMIT_S)
        Connection(write).send_bytes(_outcome(request))
        os._exit(0)
    os.close(write)
    with Connection(read) as child:
        try:
            reply = child.recv_bytes()
        except EOFError:
            reply = None
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return reply or pickle.dumps((False, f"the process died with exit code {code}"))


def serve(connection):
    for module in ("torch", "torch_npu", "pytest"):
        importlib.import_module(module)
    if os.environ["MINDSPEED_EXT_DEVICE"] == "npu":
        device.current()  # imports transfer_to_npu, which is slow
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            os._exit(0)
        connection.send_bytes(_in_fork(request))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
