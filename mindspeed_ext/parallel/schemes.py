"""How attention shares a sequence, and how linear layers share a weight, among ranks."""

from argparse import ArgumentParser
from dataclasses import dataclass
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.parallel.divisibility import require_divisible, require_positive
from mindspeed_ext.parallel.grid import Family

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
#: The overlap flags of 2D TP. The first two pass shards round a ring of their own.
OVERLAPS = (
    "enable_overlap_ag_with_matmul",
    "enable_backward_overlap_ag_with_matmul",
    "enable_overlap_matmul_with_rs",
)
#: Every flag that `add_flags` declares, with its default.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("context_parallel_algo", "ulysses_degree_in_cp")),
    **dict.fromkeys(("cp_window_size", "tp_x", "tp_y", "nd1_dim1_size", "nd2_dim1_size"), 1),
    **dict.fromkeys(("use_cp_send_recv_overlap", "tp_2d", "use_nd_matmul", *OVERLAPS), False),
}
_HELP = {
    "context_parallel_algo": "Ring, Ulysses, both, or gathered keys and values. "
    "Default: what --cp-comm-type says, which is a ring.",
    "ulysses_degree_in_cp": "With hybrid_cp_algo: how many neighbours exchange heads.",
    "cp_window_size": "Double ring: the length of the inner rings.",
    "use_cp_send_recv_overlap": "Give the ring a second group, to send and receive at once.",
    "tp_2d": "Cut every weight of the transformer layers both ways, on --tp-x by --tp-y ranks.",
    "tp_x": "With --tp-2d: the parts that heads and the MLP's width are cut into.",
    "tp_y": "With --tp-2d: the parts that the hidden size is cut into.",
    OVERLAPS[0]: "With --tp-2d: multiply each shard while the next one arrives, going forward.",
    OVERLAPS[1]: "With --tp-2d: the same going backward.",
    OVERLAPS[2]: "With --tp-2d: send each partial product while the next one is computed.",
    "use_nd_matmul": "Cut the MLP's two weights both ways, each on a grid of its own.",
    "nd1_dim1_size": "With --use-nd-matmul: the parts that the first weight's output is cut into.",
    "nd2_dim1_size": "With --use-nd-matmul: the same for the second weight.",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("context and 2D tensor parallelism").add_argument
    for name, default in DEFAULTS.items():
        how: dict[str, Any] = {"type": int, "default": default, "metavar": "N"}
        if default is False:
            how = {"action": "store_true"}
        elif name == "context_parallel_algo":
            how = {"choices": (*ALGORITHMS, *_ABSENT), "metavar": f"{{{','.join(ALGORITHMS)}}}"}
        add(flag(name), help=_HELP[name], **how)


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Those of our flags in `values` that are not at their defaults."""
    return {n: values[n] for n, usual in DEFAULTS.items() if values.get(n) not in (None, usual)}


def grid_name(values: dict[str, Any]) -> str:
    """How the flags in `values` cut weights among the TP ranks."""
    ours = DEFAULTS | given(values)
    if ours["tp_2d"]:
        return f"2D TP {ours['tp_x']} x {ours['tp_y']}"
    if ours["use_nd_matmul"]:
        return f"nd-matmul {ours['nd1_dim1_size']} and {ours['nd2_dim1_size']}"
    return "ordinary TP"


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


@dataclass(frozen=True)
class ContextScheme:
    """The flags that say how attention spans the ranks of a sequence."""

    algorithm: str | None = None
    #: Those that some layer uses.
    kinds: frozenset[str] = frozenset({RING})
    ulysses_degree: int | None = None
    window: int = 1
    overlap: bool = False

    @classmethod
    def of(cls, values: dict[str, Any]) -> "ContextScheme":
        ours, types = DEFAULTS | given(values), values.get("cp_comm_type") or [None]
        algorithm = ours["context_parallel_algo"]
        types = [types] if isinstance(types, str) else types
        for name in given(values).keys() & {"ulysses_degree_in_cp", "cp_window_size"}:
            require_positive(flag(name), ours[name])
        return cls(
            algorithm,
            frozenset(resolve_kind(algorithm, kind) for kind in types),
            ours["ulysses_degree_in_cp"],
            ours["cp_window_size"],
            bool(ours["use_cp_send_recv_overlap"]),
        )

    @property
    def has_ring(self) -> bool:
        return bool(self.kinds & {RING, HYBRID})

    def degree(self, kind: str, size: int, levels: tuple[int, ...]) -> int:
        """How many of a sequence's `size` ranks exchange heads in a layer of `kind`."""
        if kind != HYBRID or size == 1:
            return size if kind == ULYSSES else 1
        degree, hierarchical = self.ulysses_degree, "--hierarchical-context-parallel-sizes"
        if levels:
            if len(levels) != 2 or degree not in (None, levels[0]):
                raise ConfigError(
                    f"{hierarchical} {' '.join(map(str, levels))} must be two sizes: the Ulysses "
                    f"degree{f' {degree}' if degree else ''}, then the ring's length."
                )
            return levels[0]
        if degree is None:
            raise ConfigError(f"hybrid attention needs --ulysses-degree-in-cp or {hierarchical}.")
        require_divisible("CP", size, {"--ulysses-degree-in-cp": degree})
        if degree == size:
            raise ConfigError(
                f"CP {size} / --ulysses-degree-in-cp {degree} = 1 leaves no ring. "
                "Use --context-parallel-algo ulysses_cp_algo."
            )
        return degree

    def families(self, cp: Family, levels: tuple[int, ...]) -> dict[str, Family]:
        """The groups to make beside `cp`. Megatron's `hcp`, if there, serves hybrid attention."""
        if cp.size == 1:
            return {}
        made, ring = {}, cp
        if HYBRID in self.kinds:
            degree = self.degree(HYBRID, cp.size, levels)
            ring = cp.split(cp.size // degree, stride=degree)
            made = {} if levels else {"cp_ulysses": cp.split(degree), "cp_ring": ring}
        if self.overlap and self.has_ring:
            made["cp2"] = cp
        if self.window > 1:
            self._check_window(ring.size)
            names = ["cp_ring_intra", *["cp_ring_intra_overlap"] * self.overlap]
            made |= dict.fromkeys(names, ring.split(self.window))
        return made

    def _check_window(self, ring: int) -> None:
        if len(self.kinds & {RING, HYBRID}) != 1:
            raise ConfigError(
                f"--cp-window-size {self.window} needs either ring or hybrid attention, "
                f"but the layers use {' and '.join(sorted(self.kinds))}."
            )
        if self.window >= ring:
            raise ConfigError(
                f"--cp-window-size {self.window} must be smaller than the ring's length, {ring}."
            )
        require_divisible("ring length", ring, {"--cp-window-size": self.window})

    def idle_flags(self, size: int) -> list[str]:
        """Those that are given, and have nothing to do when `size` ranks share a sequence."""
        idle = {
            "context_parallel_algo": self.algorithm and size == 1,
            "ulysses_degree_in_cp": self.ulysses_degree and (size == 1 or HYBRID not in self.kinds),
            "cp_window_size": self.window > 1 and size == 1,
            "use_cp_send_recv_overlap": self.overlap and (size == 1 or not self.has_ring),
        }
        return [flag(name) for name, is_idle in idle.items() if is_idle]


@dataclass(frozen=True)
class TensorScheme:
    """The flags that cut weights both ways. Each pair is None while its feature is off."""

    #: `--tp-x` and `--tp-y`.
    xy: tuple[int, int] | None = None
    #: `--nd1-dim1-size` and `--nd2-dim1-size`.
    nd: tuple[int, int] | None = None
    #: The values of `OVERLAPS`.
    overlaps: tuple[bool, ...] = (False, False, False)

    @classmethod
    def of(cls, values: dict[str, Any]) -> "TensorScheme":
        ours, pairs = DEFAULTS | given(values), []
        for switch, names in (
            ("tp_2d", ("tp_x", "tp_y", *OVERLAPS)),
            ("use_nd_matmul", ("nd1_dim1_size", "nd2_dim1_size")),
        ):
            for name in names:
                if name in given(values) and not ours[switch]:
                    raise ConfigError(f"{flag(name)} needs {flag(switch)}.")
            for name in names[:2]:
                require_positive(flag(name), ours[name])
            pairs.append((ours[names[0]], ours[names[1]]) if ours[switch] else None)
        if all(pairs):
            raise ConfigError("--tp-2d and --use-nd-matmul exclude each other: both cut the MLP.")
        if ours[OVERLAPS[0]] and ours[OVERLAPS[2]]:
            raise ConfigError(
                f"{flag(OVERLAPS[0])} and {flag(OVERLAPS[2])} exclude each other: "
                "both cut the forward product into steps."
            )
        return cls(pairs[0], pairs[1], tuple(bool(ours[name]) for name in OVERLAPS))

    @property
    def y(self) -> int:
        return self.xy[1] if self.xy else 1

    def families(self, tp: Family) -> dict[str, Family]:
        sizes = dict(enumerate(self.nd or (), 1))
        if self.xy:
            x, y = self.xy
            if x * y != tp.size:
                raise ConfigError(f"--tp-x {x} x --tp-y {y} = {x * y} must equal TP {tp.size}.")
            sizes = {1: x}
        made = {}
        for number, size in sizes.items():
            require_divisible("TP", tp.size, {f"--nd{number}-dim1-size": size})
            made[f"nd{number}_dim1"] = tp.split(size)
            made[f"nd{number}_dim2"] = tp.split(tp.size // size, stride=size)
        if any(self.overlaps[:2]):
            made["ag_x_sd_rcv_overlap"] = made["nd1_dim1"]
            made["ag_y_sd_rcv_overlap"] = made["nd1_dim2"]
        return made
