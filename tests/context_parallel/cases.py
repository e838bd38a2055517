"""Attention problems, their whole-sequence answers, and groups of any shape in one world."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch
import torch.distributed as dist

from mindspeed_ext.context_parallel.attention import attention
from mindspeed_ext.context_parallel.documents import Documents
from mindspeed_ext.context_parallel.masks import MaskSpec, arrange
from mindspeed_ext.process_groups.groups import ContextGroups, GroupInfo
from tests.ops import formulas
from tests.ops.formulas import TOLERANCE, assert_near, randn


@cache
def _group(name, size, stride=1):
    """This rank's among all groups of `size` ranks that lie `stride` apart."""
    world = range(dist.get_world_size())
    starts = [r for r in world if r // stride % size == 0 and r + (size - 1) * stride in world]
    lists = [list(world[start::stride][:size]) for start in starts]
    return dist.new_subgroups_by_enumeration(lists)[0]


def groups(ulysses, ring, window=1, overlap_group=False, kind="p2p"):
    """None on the ranks that are left over."""
    size, rank = ulysses * ring, dist.get_rank()
    second = _group("overlap", size) if overlap_group else None
    heads, blocks = _group("", ulysses), _group("", ring, ulysses)
    inner = _group("window", window, ulysses)
    if rank >= size:
        return None
    whole = GroupInfo(tuple(range(size)), rank)
    around = whole.part(ring, ulysses, blocks, second)
    near = around.part(window, 1, inner, second)
    return ContextGroups(kind, whole, whole.part(ulysses, 1, heads), around, near)


def held(slots, rank, size):
    """Megatron's cut, written out."""
    documents = [d.view(2 * size, -1) for d in torch.arange(sum(slots)).split(slots) if len(d)]
    return torch.cat([d[[rank, -1 - rank]].flatten() for d in documents])


@dataclass(frozen=True)
class Case:
    causal: bool = True
    window: tuple | None = None
    #: "documents", "random", "keys" or "causal"; with " whole", every rank gets all rows.
    mask: str | None = None
    #: For each packed sequence: its chunks' length, and its padding as a share of the whole.
    packed: tuple = ()
    key_heads: int = 2
    value_size: int = 4
    #: Keys for each query.
    ratio: int = 1
    dtype: torch.dtype = torch.float32


def _mask(kind, sq, skv):
    later = torch.arange(skv) > torch.arange(sq)[:, None]
    noise = randn(2, 1, sq, skv, seed=5)
    document = (noise[..., :1] > 1).cumsum(2)
    return {
        "causal": lambda: later[None, None],
        "documents": lambda: later | (document != document.mT),
        "random": lambda: (noise > -0.5) | (noise[..., :1] > 1),  # some queries see nothing
        "keys": lambda: noise[:, :, :1] > 0,
    }[kind.split()[0]]()


def _expected(case, inputs, slots, lengths, mask):
    options = {"scale": 0.4, "causal": case.causal and mask is None, "window": case.window}
    if not case.packed:
        return formulas.attention(*inputs, mask=mask, **options)
    out = inputs[0].new_zeros(*inputs[0].shape[:3], case.value_size)
    for start, length in zip(accumulate(slots, initial=0), lengths, strict=False):
        real = slice(start, start + length)
        out[real] = formulas.attention(*(x[real] for x in inputs), **options)
    return out


def check(case, shape, device="cpu"):
    """This rank's output and gradients are its rows of one process's, computed in float64."""
    size, rank = shape.whole.size, shape.whole.index
    slots = tuple(2 * size * chunk for chunk, _ in case.packed or [(3, 0)])
    lengths = tuple(round(2 * size * chunk * (1 - pad)) for chunk, pad in case.packed)
    sq, batch, heads = sum(slots), 1 if case.packed else 2, 2 * case.key_heads * shape.ulysses.size
    skv = sq * case.ratio
    sizes = (sq, batch, heads, 4), *((skv, batch, case.key_heads, d) for d in (4, case.value_size))
    inputs = [randn(*s, dtype=case.dtype, seed=n) for n, s in enumerate(sizes)]
    upstream = randn(sq, batch, heads, case.value_size, dtype=case.dtype, seed=9)
    mask = case.mask and _mask(case.mask, sq, skv)
    exact = [x.double().requires_grad_() for x in inputs]
    expected = _expected(case, exact, slots, lengths, mask)
    expected = expected, *torch.autograd.grad(expected, exact, upstream.double())

    rows, keys = (held([n * slot for slot in slots], rank, size) for n in (1, case.ratio))
    places = zip(inputs, (rows, keys, keys), strict=True)
    mine = [x[at].to(device).requires_grad_() for x, at in places]
    hidden = MaskSpec(case.causal)
    if mask is not None:
        mask = mask if "whole" in case.mask or mask.shape[2] == 1 else mask[:, :, rows]
        hidden = arrange(mask.to(device), shape, len(rows), len(keys))
    documents = (Documents(slots, lengths),) * 2 if case.packed else None
    out = attention(*mine, shape, hidden, scale=0.4, window=case.window, documents=documents)
    actual = out, *torch.autograd.grad(out, mine, upstream[rows].to(device))
    for n, at in enumerate((rows, rows, keys, keys)):
        assert actual[n].dtype == case.dtype
        which = f"{n} of {case} in {shape}"
        assert_near(actual[n].cpu(), expected[n][at], TOLERANCE[case.dtype], which)


PACKED = ((2, 0), (0, 0), (1, 0.7), (3, 0.3), (1, 1), (2, 0))
CASES = [
    Case(),
    Case(causal=False, key_heads=1, value_size=2),
    Case(dtype=torch.bfloat16, key_heads=3),
    Case(window=(4, 0)),
    Case(causal=False, window=(7, 2)),
    Case(causal=False, ratio=2),
    Case(mask="causal"),
    Case(mask="documents", window=(9, 0)),
    Case(mask="random"),
    Case(mask="random", dtype=torch.float16, key_heads=1),
    Case(mask="random whole", ratio=2),
    Case(mask="keys"),
    Case(packed=PACKED),
    Case(packed=PACKED, causal=False, dtype=torch.bfloat16),
    Case(packed=PACKED, window=(3, 0)),
    Case(packed=((1, 0.9),)),
]
