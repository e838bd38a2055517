"""Compare every rank's settings through torch.distributed's store.

A collective would build the world's communicator before its options are set, and could not tell who
is late. Each rank makes a handful of requests and sends a digest; of those with the same digest,
only the first sends its settings. The last to arrive, or the first to give up, writes the verdict.
"""

import hashlib
import json
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mindspeed_ext.agreement.differences import first_difference
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups.summary import name_ranks

_TIME_TO_READ = timedelta(seconds=10)


def compare(
    shared: dist.Store, rank: int, world_size: int, values: dict[str, Any], timeout: timedelta
) -> None:
    """Return on all ranks, or raise the same error on all that have come."""
    meeting = shared.add(f"mindspeed_ext/meetings/{rank}", 1)
    store: Any = dist.PrefixStore(f"mindspeed_ext/meeting/{meeting}", shared)
    text = json.dumps(values)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    if store.add(f"holders/{digest}", 1) == 1:
        store.set(f"settings/{digest}", text)
    store.append("arrivals", f"{rank}:{digest} ")
    is_last = store.add("arrived", 1) == world_size
    if is_last or not _appears(store, "judged", timeout):
        store.compare_set("verdict", "", json.dumps(_judge(store, world_size, timeout)))
        store.set("judged", "yes")  # without libuv, `compare_set` wakes no rank that waits
    verdict = json.loads(store.get("verdict"))
    if not verdict:
        return
    if store.add("informed", 1) >= store.add("arrived", 0):
        store.set("all informed", "yes")
    if rank == 0:  # the store may end with this process
        _appears(store, "all informed", _TIME_TO_READ)
    if "late" in verdict:
        raise dist.DistStoreError(verdict["late"])
    raise ConfigError(verdict["difference"])


def _appears(store: dist.Store, key: str, timeout: timedelta) -> bool:
    with suppress(RuntimeError):  # the type of a timeout depends on the store
        store.wait([key], timeout)
        return True
    return False


def _judge(store: dist.Store, world_size: int, timeout: timedelta) -> dict[str, str]:
    arrivals = (entry.split(":") for entry in store.get("arrivals").decode().split())
    digests = {int(rank): digest for rank, digest in arrivals}
    if late := [rank for rank in range(world_size) if rank not in digests]:
        return {
            "late": f"{name_ranks(late)} did not reach the set-up of the process groups within "
            f"{timeout.total_seconds():g} s of another rank. Look at the log there, or raise "
            "--distributed-timeout-minutes."
        }
    holders: dict[str, list[int]] = {}
    for rank in range(world_size):
        holders.setdefault(digests[rank], []).append(rank)
    if len(holders) == 1:
        return {}
    found = first_difference(
        [(ranks, json.loads(store.get(f"settings/{digest}"))) for digest, ranks in holders.items()]
    )
    return {"difference": f"the ranks were not started alike: {found}."} if found else {}
