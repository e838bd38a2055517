"""Tensors and gradients across real ranks, on a wire that is as strict as HCCL's."""

import itertools

import pytest
import torch
import torch.distributed as dist

from benchmarks.boundary import Receiver, Sender
from mindspeed_ext.dist_train import Output
from mindspeed_ext.dist_train.placement import Side
from mindspeed_ext.dist_train.routes import Routes
from mindspeed_ext.dist_train.wire import Wire
from mindspeed_ext.errors import ConfigError
from tests.dist_train.strict import make_strict
from tests.ranks import run_ranks

AXES = [(), ("sp",), ("cp",), ("cp", "sp")]
SAMPLES = 12
COUNTS = [2, 0, 1, 0, 0, 0, 3, 1, 0, 0, 2, 1]


def ends(source, target):
    """This rank's end between two (DP, CP, TP) layouts, its side and its place; or Nones."""
    first = source[0] * source[1] * source[2]
    last = first + target[0] * target[1] * target[2]
    routes = Routes(Side(*source, tuple(range(first))), Side(*target, tuple(range(first, last))))
    rank = dist.get_rank()
    if rank >= last:
        return None, None, None
    kind, side = (Sender, routes.source) if rank < first else (Receiver, routes.target)
    return kind(routes, rank, Wire()), side, side.place(rank)


def shard(whole, side, place, axes, counts=None):
    """Megatron's split of [s, b, h], written the plain way."""
    dp, cp, tp = place
    owners = torch.repeat_interleave(torch.tensor(counts or [1] * SAMPLES))
    part = whole[:, owners // (SAMPLES // side.dp) == dp]
    if "cp" in axes and side.cp > 1:
        chunks = part.chunk(2 * side.cp)
        part = torch.cat([chunks[cp], chunks[-1 - cp]])
    return part.chunk(side.tp)[tp] if "sp" in axes else part


def _cross(end, side, place, split, deliver, length, width):
    torch.manual_seed(length)
    routes, samples = end.routes, SAMPLES // side.dp
    dense, dense_grad = torch.randn(2, length, SAMPLES, width)
    ragged, ragged_grad = torch.randn(2, length, sum(COUNTS), width)
    ids = torch.arange(SAMPLES).view(1, -1, 1) + 2**40
    if isinstance(end, Receiver):
        received = end.expect(samples)
        value = end.value(received)
        assert torch.equal(value["ids"], shard(ids, side, place, ()).view(-1))
        assert value["nothing"] is None
        assert not value["mask"].requires_grad and value["mask"].dtype == torch.bool
        assert value["unused"][0].dtype == torch.bfloat16
        term = 1 if "cp" in deliver else place[1] + 1  # CP ranks' terms differ
        for got, whole, grad, counts in zip(
            value["features"],
            (dense, ragged),
            (dense_grad, ragged_grad),
            (None, COUNTS),
            strict=True,
        ):
            expected = shard(whole, side, place, deliver, counts)
            if got is None:
                assert not expected.numel()
                continue
            assert torch.equal(got, expected)
            got.backward(term * shard(grad, side, place, deliver, counts))
        end.return_gradients(received)
        return
    own = COUNTS[place[0] * samples :][:samples]
    a = shard(dense, side, place, split).requires_grad_()
    b = shard(ragged, side, place, split, COUNTS).requires_grad_()
    unused = torch.ones(3, samples, dtype=torch.bfloat16, requires_grad=True)
    how = {"split": split, "deliver": deliver}
    output = {
        "features": [Output(a, **how), Output(b, counts=own, **how) if any(own) else None],
        "ids": shard(ids, side, place, ()).view(-1),
        "mask": Output(torch.ones(samples, 5, dtype=torch.bool), batch_dim=0),
        "unused": (unused,),
        "nothing": None,
    }
    sent = end.send(output, samples, gradients=True)
    end.expect_gradients(sent)
    found = {id(tensor): grad for tensor, grad in end.gradients(sent, scale=3)}
    terms = 1 if "cp" in deliver else sum(range(routes.target.cp + 1))
    factor = 3 * terms / (1 if "cp" in split else side.cp)
    torch.testing.assert_close(found[id(a)], factor * shard(dense_grad, side, place, split))
    if any(own):
        expected = factor * shard(ragged_grad, side, place, split, COUNTS)
        torch.testing.assert_close(found[id(b)], expected)
    assert not found[id(unused)].any()


def _sweep(pairs):
    make_strict()
    crossed = 0
    for source, target in pairs:
        end, side, place = ends(source, target)
        for number, (split, deliver) in enumerate(itertools.product(AXES, AXES) if end else ()):
            length, width = [(24, 2), (48, 1), (24, 400)][number % 3]  # inline, and not
            _cross(end, side, place, split, deliver, length, width)
            crossed += 1
    return crossed


def test_any_layout_reaches_any_other():
    pairs = [
        ((4, 1, 1), (1, 1, 1)),
        ((1, 1, 1), (2, 1, 1)),
        ((3, 1, 1), (2, 1, 1)),
        ((1, 1, 2), (1, 1, 3)),
        ((1, 2, 1), (1, 3, 1)),
        ((1, 2, 2), (1, 1, 1)),
        ((1, 1, 1), (1, 2, 2)),
    ]
    assert run_ranks(_sweep, 5, pairs, timeout=100)[0] == 16 * len(pairs)


@pytest.mark.slow
def test_eight_ranks():
    halves = [(2, 2, 1), (2, 1, 2), (1, 2, 2)]
    pairs = [*itertools.permutations(halves, 2), ((3, 1, 2), (1, 2, 1)), ((2, 1, 1), (3, 2, 1))]
    assert run_ranks(_sweep, 8, pairs, timeout=200) == [16 * len(pairs)] * 8


def _gather(make_outputs):
    """What two replicas' outputs become at one receiver: a value, or an error's text."""
    end, _, place = ends((2, 1, 1), (1, 1, 1))
    results = []
    for pair in make_outputs():
        try:
            if isinstance(end, Sender):
                end.send(pair[place[0]], 1, gradients=False)
                end.wire.end_batch(keep=0)
            else:
                results.append(end.value(end.expect(2)))
        except ConfigError as error:
            results.append(str(error))
    return results


def _uneven():
    short, long = torch.ones(1, 1), torch.full((2, 1), 2.0)
    return [
        (Output(short, pad=True), Output(long, pad=True)),
        (None, None),
        (None, {"x": Output(long, batch_dim=0, counts=[2])}),
        (Output(torch.ones(0, 7), 0, [0]), Output(long, 0, [2])),
        (short, long),
        (short, None),
        ([short], {"x": short}),
    ]


def test_replicas_that_differ_are_joined_or_refused():
    padded, nothing, half, empty, *errors = run_ranks(_gather, 3, _uneven, timeout=60)[2]
    assert padded.tolist() == [[1, 2], [0, 2]]
    assert nothing is None
    assert half["x"].tolist() == empty.tolist() == [[2], [2]]
    for error, words in zip(errors, ["pad=True", "counts", "different lists"], strict=True):
        assert words in error


def _bad_outputs():
    end, _, _ = ends((1, 1, 1), (1, 2, 1))
    cases = [
        (torch.ones(2, 3), "should run over this replica's 2 samples"),
        (Output(torch.ones(3, 4), 0, counts=[1, 1]), r"counts \[1, 1\] must give"),
        (Output(torch.ones(6, 2), deliver="cp"), "sequence of 6 .* multiple of 4"),
        (Output(torch.ones(4, 2), split=["tp"]), "takes 'cp' and 'sp'"),
        (Output(torch.ones(4), 0, [2, 2], deliver="cp"), "sequence_dim of its own"),
        (Output(torch.ones(2), batch_dim=1), "batch_dim is 1"),
        ({"x": 1.5}, "not a float"),
    ]
    for output, pattern in cases:
        with pytest.raises(ConfigError, match=pattern):
            end.send(output, 2, gradients=False)
    with pytest.raises(ConfigError, match="wrap each output"):
        end.send(torch.ones(4, 2), 2, gradients=False, sharded=True)


def test_an_output_that_cannot_cross_is_refused():
    run_ranks(_bad_outputs, 1, timeout=60)


def _send_first(flag):
    import time

    end, _, _ = ends((1, 1, 2), (1, 1, 2))
    if isinstance(end, Receiver):
        while len(list(flag.iterdir())) < 2:  # nothing is received until both sends have returned
            time.sleep(0.01)
        return end.value(end.expect(1)).shape
    peers, send = [], end.wire.send
    end.wire.send = lambda tensor, peer: peers.append(peer) or send(tensor, peer)
    end.send(Output(torch.ones(2**16, 1), split="sp", deliver="sp"), 1, gradients=False)
    (flag / str(dist.get_rank())).touch()
    end.wire.end_batch(keep=0)
    return set(peers)


def test_sends_are_asynchronous_and_go_only_where_needed(tmp_path):
    assert run_ranks(_send_first, 4, tmp_path, timeout=60) == [{2}, {3}, (2**16, 1), (2**16, 1)]
