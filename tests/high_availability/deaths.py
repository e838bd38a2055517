"""Train on forked ranks until one of them dies, and stand in for the launcher."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from functools import partial

import pytest

from mindspeed_ext.local_ranks import send_message
from tests.checkpoints.loop import DEFAULTS, observe, pretrain, wrap
from tests.ranks import RankError, run_ranks
from tests.training.launch import arguments, run_script

_TRAINING = "megatron.training.training"
_OPTIMIZER = "megatron.core.optimizer.optimizer"
#: The call that the victim does not get past.
PLACES = {
    "forward": "megatron.core.pipeline_parallel.schedules.forward_step",
    "after-reduction": f"{_OPTIMIZER}.ChainedOptimizer.step",
    "update": "torch.optim.adam.adam",
    "save": "megatron.training.checkpointing.generate_state_dict",
}


@dataclass(frozen=True)
class Death:
    rank: int
    #: Counted from 1. None is before the first step.
    iteration: int | None
    place: str = "forward"
    #: "kill": SIGKILL, so gloo raises in the peers. "hang": they wait without an error, as on
    #: HCCL, and then get SIGTERM. "raise": the rank fails by itself, and nobody is signalled.
    how: str = "kill"

    def plant(self, announce=lambda: None):
        """Inside a rank."""
        now = {}

        def note(original, *args, **kwargs):
            from megatron.training import get_args

            now["iteration"] = kwargs.get("iteration", getattr(get_args(), "curr_iteration", 0)) + 1
            return original(*args, **kwargs)

        def die(original, *args, **kwargs):
            if now.get("iteration") != self.iteration:
                return original(*args, **kwargs)
            announce()
            if self.how == "raise":
                raise RuntimeError("the planted fault")
            # With its children: 0.12.1's checkpoint writer leaves one that holds gloo's sockets.
            os.killpg(os.getpid(), signal.SIGKILL if self.how == "kill" else signal.SIGSTOP)

        if int(os.environ["RANK"]) == self.rank:
            wrap(f"{_TRAINING}.train_step", note)
            wrap(PLACES[self.place], die)


def protected(save, flags=""):
    return f"--enable-high-availability --save {save} --load {save} --save-interval 100 {flags}"


def _prepare(folder, death, setup):
    from mindspeed_ext.high_availability import guard

    def announce():
        send_message("dying")
        while not (folder / "heard").exists():  # or a survivor's failure could be read first
            time.sleep(0.01)

    guard.POLL_SECONDS = 0.3
    rank = os.environ["RANK"]
    (folder / f"pid{rank}").write_text(str(os.getpid()))
    os.dup2(os.open(folder / f"err{rank}", os.O_WRONLY | os.O_CREAT), 2)
    death.plant(announce)
    if setup:
        setup()


def until_death(folder, corpus, flags, world_size, death, setup=None):
    """Run until every survivor has stopped; return each one's last words, by rank."""
    folder.mkdir(parents=True)
    survivors = [rank for rank in range(world_size) if rank != death.rank or death.how == "raise"]

    def words():
        logs = {rank: (folder / f"err{rank}").read_text() for rank in survivors}
        return {rank: log.partition("stopping on ")[2].split("\n")[0] for rank, log in logs.items()}

    def launcher(message):
        (folder / "heard").touch()
        if death.how == "hang":
            time.sleep(0.5)
            for rank in survivors:
                with contextlib.suppress(
                    ProcessLookupError
                ):  # it has seen the rescue folder already
                    os.kill(int((folder / f"pid{rank}").read_text()), signal.SIGTERM)
        deadline = time.monotonic() + 180
        while not all(words().values()) and time.monotonic() < deadline:
            time.sleep(0.05)

    argv, prepare = (
        arguments(corpus, f"{DEFAULTS} {flags}"),
        partial(_prepare, folder, death, setup),
    )
    with pytest.raises(RankError) as failure:
        run_ranks(observe, world_size, run_script, folder, argv, prepare, on_message=launcher)
    assert all(words().values()), (words(), failure.value)
    return words()


def restart(folder, corpus, flags, world_size, setup=None):
    """Train to the end; return the ranks' outcomes, and the first iteration that they ran."""
    ranks = pretrain(folder, corpus, flags, world_size, setup)
    return ranks, min((number for rank in ranks for number in rank.losses), default=None)
