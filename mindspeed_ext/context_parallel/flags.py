"""The flags of context parallelism. `plan` reads them too, so this needs no torch."""

from argparse import ArgumentParser
from typing import Any

from mindspeed_ext.errors import ConfigError

#: Megatron's names for the kinds of context parallelism.
RING, ULYSSES, HYBRID, GATHER = KINDS = "p2p", "a2a", "a2a+p2p", "all_gather"
ALGORITHMS = {
    "megatron_cp_algo": RING,
    "ulysses_cp_algo": ULYSSES,
    "hybrid_cp_algo": HYBRID,
    "kvallgather_cp_algo": GATHER,
}
#: MindSpeed's other algorithms, each with the nearest of ours.
_ABSENT = {"adaptive_cp_algo": "megatron_cp_algo", "hybrid_adaptive_cp_algo": "hybrid_cp_algo"}
DEFAULTS: dict[str, Any] = {
    "context_parallel_algo": None,
    "ulysses_degree_in_cp": None,
    "cp_window_size": 1,
    "use_cp_send_recv_overlap": False,
}


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("context parallelism").add_argument
    add(
        "--context-parallel-algo",
        metavar=f"{{{','.join(ALGORITHMS)}}}",
        help="Ring, Ulysses, both, or gathered KV. Default: what --cp-comm-type says, "
        "which is a ring.",
    )
    add(
        "--ulysses-degree-in-cp",
        type=int,
        metavar="N",
        help="With hybrid_cp_algo: how many neighbours exchange heads.",
    )
    add(
        "--cp-window-size",
        type=int,
        default=1,
        metavar="N",
        help="Double ring: the length of the inner rings.",
    )
    add(
        "--use-cp-send-recv-overlap",
        action="store_true",
        help="Give the ring a second group, to send and receive at once.",
    )


def resolve_kind(algorithm: str | None, comm_type: str | None) -> str:
    """What `--context-parallel-algo` and one word of `--cp-comm-type` ask for together."""
    kind = {None: RING, "allgather": GATHER}.get(comm_type, comm_type)  # Megatron has both words
    if kind not in KINDS:
        raise ConfigError(f"--cp-comm-type {comm_type!r} must be one of {', '.join(KINDS)}.")
    if algorithm is None:
        return str(kind)
    if algorithm in _ABSENT:
        raise ConfigError(
            f"--context-parallel-algo {algorithm} is a MindSpeed algorithm that mindspeed_ext "
            f"does not implement. Use {_ABSENT[algorithm]}, which takes any mask."
        )
    if algorithm not in ALGORITHMS:
        known = ", ".join(ALGORITHMS)
        raise ConfigError(f"--context-parallel-algo {algorithm!r} must be one of {known}.")
    if kind not in (RING, ALGORITHMS[algorithm]):  # a ring is Megatron's default
        raise ConfigError(
            f"--context-parallel-algo {algorithm} means --cp-comm-type {ALGORITHMS[algorithm]}, "
            f"not {comm_type}. Give only one of the two flags."
        )
    return ALGORITHMS[algorithm]
