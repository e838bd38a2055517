"""Let gloo's worker threads finish before this process forks, ends a group or exits.

A worker frees a collective's tensors after the caller has gone on, and enters the interpreter to do
so. Meanwhile a forked child can inherit a held lock, a group's destructor deadlocks, and the
interpreter's exit aborts. torch offers nothing to wait on, so this asks Linux which threads run.
"""

import atexit
import functools
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

#: A thread of the user's may never rest.
_MOST_SECONDS = 0.2


@functools.cache
def settle_at_fork_and_exit() -> None:
    os.register_at_fork(before=settle)
    atexit.register(settle)


def settle() -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    time.sleep(0.001)  # hands the interpreter to a worker that waits for it
    while _another_runs() and time.monotonic() < deadline:
        time.sleep(0.001)


def _another_runs() -> bool:
    own = str(threading.get_native_id())
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # it has ended
            state = (task / "stat").read_bytes().rpartition(b")")[2].split()[0]
            if state in (b"R", b"D") and task.name != own:
                return True
    return False
