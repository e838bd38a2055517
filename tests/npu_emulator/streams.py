"""Streams and events. Kernels end before their launch returns; only HCCL's sends and receives
run behind the host, each stream's in order. Whatever would wait for them on the device holds the
host instead, so a program that would deadlock there deadlocks here.
"""

import ctypes
import queue
import threading
from concurrent.futures import Future

from tests.npu_emulator import counts


class _Stream:
    def __init__(self):
        self.tasks, self.last = queue.SimpleQueue(), None
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            task, done = self.tasks.get()
            try:
                done.set_result(task())
            except Exception as error:
                done.set_exception(error)


_streams = {}
#: The task that each event follows.
_events = {}


def enqueue(stream, task):
    if stream not in _streams:
        _streams[stream] = _Stream()
    _streams[stream].last = done = Future()
    _streams[stream].tasks.put((task, done))


def drain(stream):
    if stream in _streams:
        _streams[stream].last.result()


def _drain_event(event):
    if task := _events.get(event):
        task.result()


def aclrtRecordEvent(event, stream, *_):
    def complete(done):
        if _events[event] is done:
            pending.value = 0

    pending = ctypes.c_int.from_address(event)
    _events[event] = task = _streams[stream].last if stream in _streams else None
    pending.value = task is not None
    if task:
        task.add_done_callback(complete)


def aclrtStreamWaitEvent(stream, event, *_):
    if stream not in _streams:
        _drain_event(event)
    elif task := _events.get(event):
        enqueue(stream, task.result)


def aclrtSynchronizeEvent(event, *_):
    counts.add("synchronisations", "event")
    _drain_event(event)


def aclrtSynchronizeStream(stream, *_):
    counts.add("synchronisations", "stream")
    drain(stream)


aclrtSynchronizeStreamWithTimeout = aclrtSynchronizeStream


def aclrtSynchronizeDevice(*_):
    counts.add("synchronisations", "device")
    for stream in list(_streams):
        drain(stream)
