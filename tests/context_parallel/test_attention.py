"""Every arrangement of ranks against the formula, and what dropout and memory do."""

import pytest
import torch
import torch.distributed as dist

from mindspeed_ext.context_parallel.attention import attention
from mindspeed_ext.context_parallel.documents import Documents
from mindspeed_ext.context_parallel.masks import MaskSpec, arrange
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.ops.portable import cpu_kernel
from tests.context_parallel.cases import CASES, check, groups
from tests.ranks import run_ranks

#: Ulysses degree, ring length, window, a second group, kind.
SMALL = [
    (1, 2),
    (1, 3, 1, True),
    (4, 1),
    (2, 2, 1, True),
    (1, 4, 2),
    (1, 4, 1, False, "all_gather"),
]
LARGE = [(1, 8), (8, 1), (3, 2), (2, 3), (1, 6, 2, True), (1, 6, 3), (1, 8, 4), (2, 4, 2, True)]


def _all_cases(shapes):
    for shape in [groups(*shape) for shape in shapes]:
        for case in CASES if shape else ():
            check(case, shape)


def _on_torchs_kernel():
    cpu_kernel._FULL_KEYS = cpu_kernel._TRIANGLE_KEYS = 1
    _all_cases([(1, 2), (2, 1)])


@pytest.mark.lane
def test_the_kernel_for_long_sequences_matches_the_formula():
    run_ranks(_on_torchs_kernel, 2)


def test_four_ranks_match_the_formula():
    run_ranks(_all_cases, 4, SMALL)


@pytest.mark.slow
@pytest.mark.long
def test_eight_ranks_match_the_formula():
    run_ranks(_all_cases, 8, LARGE)


def _many_documents():
    shape, tokens = groups(2, 1), 2200
    inputs = [torch.randn(tokens // 2, 1, 2, 4) for _ in range(3)]
    documents = Documents((tokens,), (tokens,), tuple(range(tokens + 1)))
    out = attention(*inputs, shape, MaskSpec(True), scale=1.0, documents=(documents,) * 2)
    torch.testing.assert_close(out, inputs[2])


def test_ulysses_takes_more_documents_than_one_call_of_a_kernel():
    run_ranks(_many_documents, 2)


def _saved_bytes(shape, tokens=64):
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    inputs = [torch.randn(tokens // shape.whole.size, 1, 4, 8, requires_grad=True) for _ in "qkv"]
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = attention(*inputs, shape, MaskSpec(True), scale=1.0)
    out.sum().backward()
    return sum(saved.values())


def _memory():
    shapes = [groups(*shape) for shape in ((1, 1), (1, 4), (4, 1), (2, 2), (1, 4, 2))]
    return [_saved_bytes(shape) for shape in shapes if shape]


def test_what_a_rank_keeps_for_the_backward_pass_falls_as_one_over_cp():
    alone, *shared = run_ranks(_memory, 4)[0]
    assert shared == [alone // 4] * 4


def _refusals():
    ring, ulysses, x = groups(1, 2), groups(2, 1), torch.zeros(4, 1, 3, 2)

    def refused(message, *inputs, shape=ring, **options):
        with pytest.raises(ConfigError, match=message):
            attention(*inputs, shape, MaskSpec(True), scale=1.0, **options)

    refused(r"sequence length 6 is not divisible by 2 x CP 4 \(6 = 1 x 4 \+ 2\)", *[x[:3]] * 3)
    refused("heads a rank 3 is not divisible by Ulysses degree 2", x, x, x, shape=ulysses)
    refused("cannot use a key-value cache", x[:2], x, x)
    uneven = Documents.packed([0, 2, 8], [0, 2, 8], 8)
    refused("packed sequence 2 is not divisible by 2 x CP 4", x, x, x, documents=(uneven,) * 2)
    with pytest.raises(ConfigError, match="do not fit 8 tokens"):
        Documents.packed([0, 4, 12], [0, 4, 12], 8)
    with pytest.raises(ConfigError, match=r"needs all 4 x 2 = 8 keys.*got \[1, 1, 4, 4\]"):
        arrange(torch.zeros(4, 4, dtype=torch.bool), ring, 4, 4)
    dist.barrier()


def test_what_cannot_be_cut_is_refused_on_every_rank():
    run_ranks(_refusals, 2)
