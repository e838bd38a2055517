"""How attention shares a sequence, and how linear layers share a weight, among ranks."""

from dataclasses import dataclass
from typing import Any

from mindspeed_ext.context_parallel import flags as cp_flags
from mindspeed_ext.context_parallel.flags import HYBRID, RING, ULYSSES, resolve_kind
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups.divisibility import require_divisible, require_positive
from mindspeed_ext.process_groups.grid import Family
from mindspeed_ext.tensor_parallel_2d import flags as tp_2d_flags
from mindspeed_ext.tensor_parallel_2d.flags import OVERLAPS
from mindspeed_ext.utils.flags import flag, given

DEFAULTS = cp_flags.DEFAULTS | tp_2d_flags.DEFAULTS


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
        ours, types = DEFAULTS | given(values, DEFAULTS), values.get("cp_comm_type") or [None]
        algorithm = ours["context_parallel_algo"]
        types = [types] if isinstance(types, str) else types
        for name in given(values, DEFAULTS).keys() & {"ulysses_degree_in_cp", "cp_window_size"}:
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
            made["cp_ring_intra"] = ring.split(self.window)
            if self.overlap:
                made["cp_ring_intra_overlap"] = made["cp_ring_intra"]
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
        ours, pairs = DEFAULTS | given(values, DEFAULTS), []
        for switch, first, second in (
            ("tp_2d", "tp_x", "tp_y"),
            ("use_nd_matmul", "nd1_dim1_size", "nd2_dim1_size"),
        ):
            for name in (first, second):
                require_positive(flag(name), ours[name])
            pairs.append((ours[first], ours[second]) if ours[switch] else None)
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
