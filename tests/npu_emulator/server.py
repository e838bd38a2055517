"""Import torch_npu once, then serve each request that arrives on a socket in new processes."""

import importlib
import os
import pickle
import signal
import sys
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import Connection

from mindspeed_ext import device, local_ranks
from tests.npu_emulator.pickling import dumps

TIME_LIMIT_S = 300


def _outcome(serve, request):
    try:
        return dumps((True, serve(*pickle.loads(request))))
    except BaseException:
        return pickle.dumps((False, traceback.format_exc()))


def _call(module, name, args, kwargs):
    fn = getattr(importlib.import_module(module), name)
    return getattr(fn, "npu_body", fn)(*args, **kwargs)


def _with_ranks(*request):
    importlib.import_module("tests.ranks")
    forkserver.set_forkserver_preload(local_ranks.preloaded())  # the stubs survive a fork
    forkserver.ensure_running()
    return _call(*request)


def _in_fork(request):
    read, write = os.pipe()
    pid = os.fork()
    if pid == 0:
        signal.alarm(TIME_LIMIT_S)
        Connection(write).send_bytes(_outcome(_call, request))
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
    device.current()  # imports torch_npu and transfer_to_npu, which is slow
    while True:
        try:
            way, request = pickle.loads(connection.recv_bytes())
        except EOFError:
            os._exit(0)
        reply = _in_fork(request) if way == "call" else _outcome(_with_ranks, request)
        connection.send_bytes(reply)


if __name__ == "__main__":
    # By its own name, so that ranks do not run this module again.
    importlib.import_module("tests.npu_emulator.server").serve(Connection(int(sys.argv[1])))
