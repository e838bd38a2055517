"""Buffer sizes, and the device memory that they take."""

import os
from collections.abc import Collection
from math import ceil

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl import keys
from mindspeed_ext.hccl.traffic import Traffic
from mindspeed_ext.process_groups.layout import Layout

MB = 2**20
_BYTES_PER_MEMBER = 16 * 1024  # for scalars and timers, of which a gather brings one set a member
_COPIES = 2  # HCCL allocates one buffer to send from and one to receive into


def default_mb() -> int:
    """What HCCL gives a group that has no size of its own."""
    text = os.environ.get("HCCL_BUFFSIZE") or "200"
    if not (text.isdecimal() and int(text) > 0):
        raise ConfigError(f"HCCL_BUFFSIZE must be a whole number of MB, at least 1, not {text!r}.")
    return int(text)


def size_mb(options: keys.Options) -> int:
    """The buffer size of a group with `options`."""
    return int(options.get(keys.BUFFER) or default_mb())


def needed_bytes(traffic: Traffic) -> dict[str, float]:
    """For every group, room for its largest message. A group of one rank sends none."""
    messages, needed = traffic.largest_messages(), {}
    for name, families in traffic.layout.families.items():
        members = max(family.size for family in families)
        needed[name] = max(messages.get(name, 0) if members > 1 else 0, members * _BYTES_PER_MEMBER)
    return needed


def adaptive_mb(traffic: Traffic) -> dict[str, int]:
    """What each group needs, up to HCCL's default size. HCCL moves a larger message in pieces."""
    limit = default_mb()
    return {name: ceil(min(size / MB, limit)) for name, size in needed_bytes(traffic).items()}


def memory_mb(
    layout: Layout, options: dict[str, keys.Options], communicating: Collection[str]
) -> dict[str, list[int]]:
    """The memory that each family takes on one of its ranks.

    Groups with one `hccl_buffer_name` share a buffer, which is charged to the largest.
    """
    sizes = {name: size_mb(options[name]) for name in communicating}
    memory = {name: [0] * len(families) for name, families in layout.families.items()}
    shared = set()
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        for level, family in enumerate(layout.families[name]):
            buffer = options[name].get(keys.SHARED_BUFFER, (name, level))
            if family.size > 1 and buffer not in shared:
                shared.add(buffer)
                memory[name][level] = _COPIES * sizes[name]
    return memory
