"""Keep a restarted job from reading the addresses that its dead ranks left in torchrun's store."""

import os
import time
import uuid
from typing import Any

import torch.distributed as dist

from mindspeed_ext import settings
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_TICKETS, _ANSWER = "mindspeed_ext/tickets", "mindspeed_ext/answer/{}"


def _may_restart() -> bool:
    """By what all nodes agree on. Their restart counts differ."""
    asked = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
    asked = asked or getattr(settings.get(), "enable_high_availability", False)
    return asked and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@PATCHES.wrap(
    "torch.distributed.init_process_group",
    reason="torchrun's store outlives a launch, so a restart connects to the last one's ports.",
    when=_may_restart,
    order=1,
)
def prefix_store_keys(original: Call, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    meets = given["store"] is None and given["backend"] != "fake"
    if meets and given["init_method"] in (None, "env://"):
        options = {"timeout": given["timeout"]} if given["timeout"] else {}
        joined = dist.rendezvous("env://", given["rank"], given["world_size"], **options)
        store, rank, size = next(joined)
        own = dist.PrefixStore(launch_name(store, rank, size), store)
        given.update(store=own, init_method=None, rank=rank, world_size=size)
    return original(**given)


def launch_name(store: Any, rank: int, world_size: int) -> str:
    """A new name, the same on all ranks, whatever earlier launches left in `store`.

    Each rank draws a new ticket, and rank 0 answers it.
    """
    if rank:
        name = store.get(_ANSWER.format(store.add(_TICKETS, 1))).decode()
        store.add(name, 1)
        return str(name)
    name, answered = f"mindspeed_ext/{uuid.uuid4().hex}", 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (joined := store.add(name, 0) + 1) < world_size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {joined} of {world_size} ranks have started")
        if tickets := range(answered + 1, store.add(_TICKETS, 0) + 1):
            store.multi_set([_ANSWER.format(n) for n in tickets], [name] * len(tickets))
            answered = tickets[-1]
        time.sleep(0.02)
    return name
