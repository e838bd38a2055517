"""The guard alone, in processes of its own, with real signals."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time

import pytest

from mindspeed_ext.high_availability import guard

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")
FORK = multiprocessing.get_context("fork")


def run(tmp_path, body, before_saving=lambda: None):
    """The exit code of `body(guard)` after step 1, and the step that was saved."""

    def save(mark):
        before_saving()
        (tmp_path / "saved").write_text(mark)
        return "saved"

    def main():
        watched = guard.Guard(tmp_path / "rescue", save)
        watched.finish_step("1")
        with watched.watching():
            body(watched)

    (process := FORK.Process(target=main)).start()
    process.join(60)
    process.kill()
    saved = tmp_path / "saved"
    return process.exitcode, saved.read_text() if saved.exists() else None


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def block_in_c():
    """Take a mutex twice. Like a collective without its peer, no signal makes this return."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    threading.Timer(0.1, terminate).start()
    libc.pthread_mutex_lock(mutex)


def test_sigterm_saves_although_the_main_thread_never_returns(tmp_path):
    assert run(tmp_path, lambda watched: block_in_c()) == (143, "1")
    assert (tmp_path / "rescue").is_dir()


def test_an_update_that_ends_in_time_is_saved(tmp_path):
    def body(watched):
        watched.begin_update(lambda: None)
        terminate()
        time.sleep(0.2)
        watched.finish_step("2")
        time.sleep(60)

    assert run(tmp_path, body) == (143, "2")


def test_an_update_that_never_ends_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "UPDATE_SECONDS", 0.1)
    assert run(tmp_path, lambda g: (g.begin_update(lambda: None), block_in_c())) == (143, None)


def test_no_update_begins_during_a_save(tmp_path):
    saving = threading.Event()

    def body(watched):
        terminate()
        saving.wait()
        watched.begin_update(lambda: None)
        (tmp_path / "updated").touch()

    assert run(tmp_path, body, lambda: (saving.set(), time.sleep(0.2))) == (143, "1")
    assert not (tmp_path / "updated").exists()


def test_an_error_in_a_signal_handler_does_not_end_the_save(tmp_path):
    def body(watched):
        signal.signal(signal.SIGCHLD, lambda *_: 1 / 0)  # as DataLoader's, when a worker is killed
        raise RuntimeError("connection closed by peer")

    def lose_a_worker():
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGCHLD)
        time.sleep(0.2)

    assert run(tmp_path, body, lose_a_worker) == (1, "1")


def test_terminating_a_forked_worker_starts_no_rescue(tmp_path):
    def body(watched):
        started = FORK.Event()
        (worker := FORK.Process(target=lambda: (started.set(), time.sleep(60)))).start()
        started.wait()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM

    assert run(tmp_path, body) == (0, None)
