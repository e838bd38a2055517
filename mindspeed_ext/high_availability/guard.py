"""Notice that the job is ending, and hold this rank's state still while it is saved.

The training thread may be inside a collective that never returns, where Python runs no signal
handler. So a thread waits for the byte that the interpreter's C handler writes on SIGTERM.
"""

import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

#: How often the folder is looked at, for ranks that no signal or error reaches.
POLL_SECONDS = 2.0
#: How long the ranks may take to agree on an update, and then to finish it.
AGREE_SECONDS, UPDATE_SECONDS = 2.0, 10.0
_ENDED = b"\0"  # no signal has this number
_undo_signals = ExitStack()
# Otherwise a forked worker would ignore SIGTERM, and report it as this process's.
os.register_at_fork(after_in_child=_undo_signals.close)


def log(message: str) -> None:
    """From every rank, since any of them may be the only one left."""
    line = f"> mindspeed_ext: rank {os.environ.get('RANK', 0)}: {message}\n"
    os.write(sys.__stderr__.fileno() if sys.__stderr__ else 2, line.encode())


class Guard:
    """`save(snapshot)` is called at most once, and no update begins after that.

    A snapshot holds the small state of a finished step. The large state stays where it is, and
    belongs to that step until the next update begins.
    """

    def __init__(self, rescue_folder: Path, save: Callable[[Any], str]) -> None:
        #: A folder that exists once any rank has begun to save.
        self.rescue_folder = rescue_folder
        self._save = save
        self._snapshot: Any = None
        self._changed = threading.Condition()
        self._watching = self._agreeing = self._stopping = self._frozen = False
        #: The name of the exception that ended the training thread's work.
        self._raised = ""

    def finish_step(self, snapshot: Any) -> None:
        with self._changed:
            self._snapshot = snapshot
            self._changed.notify_all()

    def begin_update(self, wait_for_all: Callable[[], None]) -> None:
        """Return only when all ranks are here, so that a dead one leaves them all at one step."""
        with self._changed:
            if self._snapshot is None:
                return
            self._changed.wait_for(lambda: not self._stopping)  # until the process exits
            self._agreeing = True
        wait_for_all()
        with self._changed:
            self._changed.wait_for(lambda: not self._frozen)
            self._snapshot, self._agreeing = None, False
            self._changed.notify_all()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Save if the block raises. Save and exit on SIGTERM, or when another rank saves."""
        if self._watching:
            yield
            return
        with self._thread():
            try:
                yield
            except (Exception, KeyboardInterrupt) as error:
                with self._changed:
                    self._raised = type(error).__name__
                    self._changed.notify_all()
                raise

    @contextmanager
    def _thread(self) -> Iterator[None]:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        _undo_signals.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        before = signal.signal(signal.SIGTERM, _overlook_dying_workers)
        _undo_signals.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        done = threading.Event()
        threading.Thread(target=self._watch, args=(reader, done), daemon=True).start()
        self._watching = True
        try:
            yield
        finally:
            os.write(writer, _ENDED)
            while not done.is_set():
                with suppress(Exception):  # from a signal handler, which must not end the save
                    done.wait()
            self._watching = False
            _undo_signals.close()
            os.close(reader)
            os.close(writer)

    def _watch(self, reader: int, done: threading.Event) -> None:
        try:
            if (cause := self._wait_for_cause(reader)) and not self._stopping:
                log(f"stopping on {cause}; {self._rescue()}")
                if not self._raised:  # or its traceback would be lost
                    os._exit(128 + signal.SIGTERM)
        finally:
            done.set()

    def _wait_for_cause(self, reader: int) -> str:
        events = select.poll()
        events.register(reader, select.POLLIN)
        while True:
            if not events.poll(POLL_SECONDS * 1000):
                if os.path.exists(self.rescue_folder):
                    return "another rank's rescue"
            elif signal.SIGTERM in (numbers := os.read(reader, 256)):
                return "SIGTERM"
            elif _ENDED in numbers:
                return self._raised

    def _rescue(self) -> str:
        with self._changed:
            self._stopping = True
        try:
            self.rescue_folder.mkdir(parents=True, exist_ok=True)
            snapshot = self._freeze()
            return self._save(snapshot) if snapshot else "it is in mid-update, so it saves nothing"
        except Exception as error:
            return f"saving failed: {error!r}\n{traceback.format_exc()}"

    def _freeze(self) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._raised or not self._agreeing, AGREE_SECONDS)
            self._changed.wait_for(lambda: self._raised or self._snapshot, UPDATE_SECONDS)
            self._frozen = True
            return self._snapshot


def _overlook_dying_workers(*_: Any) -> None:
    """torchrun signals a rank's loader workers too, and their death would raise in mid-update."""
    signal.signal(signal.SIGCHLD, lambda *_: None)
