"""Order a global batch so that no replica waits for another's samples.

Every rank works out the same order, with no communication. Units, which are samples or whole
microbatches, go into bins: what one replica computes between two meetings with the others. The
bins of one such wave are filled to one level, which is the mean unless one unit alone exceeds it.
"""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import fsum, lcm
from operator import itemgetter

from mindspeed_ext.dist_train.batches import Batches

#: Its work, and its position in the global batch.
Unit = tuple[float, int]
Bin = list[Unit]


def order(
    batches: Batches, count: int, work: Mapping[str, Sequence[float]], whole: Collection[str] = ()
) -> list[int]:
    """For each place in a global batch of `count` samples, the sample that takes it.

    work: by sub-model, what each sample costs it. whole: whose microbatches keep their samples.
    """
    spread = {n: _variance(w) / batches.cuts[n].dp ** 2 for n, w in work.items() if min(w) < max(w)}
    if not spread:
        return list(range(count))
    model = batches.placement.config.named(max(spread, key=spread.__getitem__))
    cut, size = batches.cuts[model.name], lcm(*(batches.cuts[name].share for name in whole))
    width = lcm(size, cut.share)  # replicas that share a unit count as one lane
    lanes, per_round = max(cut.round // width, 1), width // size
    rounds = count // (lanes * width)
    burst = model.ahead if model.shares else 1
    lengths = [min(burst, rounds - start) * per_round for start in range(0, rounds, burst)]
    waves = list(_waves(_units(work, count, size), lengths, lanes))
    if not model.shares:
        waves = _interleaved(waves)
    loads, places = [0.0] * lanes, []
    for wave in waves:
        bins = _dealt(wave, loads)
        for at in range(0, len(wave[0]), per_round):
            places += [start for units in bins for _, start in units[at : at + per_round]]
    return [start + offset for start in places for offset in range(size)]


def _variance(values: Sequence[float]) -> float:
    mean = fsum(values) / len(values)
    return fsum((value - mean) * (value - mean) for value in values) / len(values)


def _units(work: Mapping[str, Sequence[float]], count: int, size: int) -> list[Unit]:
    totals = list(map(fsum, zip(*work.values(), strict=True)))
    return sorted((fsum(totals[at : at + size]), at) for at in range(0, count, size))


def _load(units: Bin) -> float:
    return fsum(work for work, _ in units)


def _waves(units: list[Unit], lengths: list[int], lanes: int) -> Iterator[list[Bin]]:
    """Empty `units`, which ascend, into waves of `lanes` bins of each length, heaviest first."""
    left = _load(units)
    for length in lengths:
        level = units[-1][0] + _load(units[: length - 1])
        wave = []
        for _ in range(lanes):
            wave.append(_fill(units, length, max(level, left / len(units) * length)))
            left -= (load := _load(wave[-1]))
            level = max(level, load)
        yield _evened(wave)


def _fill(units: list[Unit], length: int, level: float) -> Bin:
    """The heaviest unit, and then each time the one that leaves room for the lightest."""
    taken = [units.pop()]
    level -= taken[0][0]
    for after in reversed(range(length - 1)):
        room = level - after * units[0][0]
        at = min(bisect_left(units, (room, -1)), len(units) - 1)
        over = units[at][0] - room
        if at and over > 0 and (after or over >= room - units[at - 1][0]):
            at -= 1
        taken.append(units.pop(at))
        level -= taken[-1][0]
    return taken


def _evened(wave: list[Bin]) -> list[Bin]:
    """Swap units between the fullest bin and the emptiest, for as long as that helps."""
    loaded = sorted(((_load(units), units) for units in wave), key=itemgetter(0))
    for _ in range(2 * len(wave)):
        (low, emptiest), (high, fullest) = loaded[0], loaded[-1]
        heavy, light = ({work: at for at, (work, _) in enumerate(b)} for b in (fullest, emptiest))
        gap, a, b = min((abs(high - low - 2 * (a - b)), a, b) for a in heavy for b in light)
        if gap >= high - low:
            break
        fullest[heavy[a]], emptiest[light[b]] = emptiest[light[b]], fullest[heavy[a]]
        del loaded[-1], loaded[0]
        for units in (emptiest, fullest):
            insort(loaded, (_load(units), units), key=itemgetter(0))
    return wave


def _interleaved(waves: list[list[Bin]]) -> list[list[Bin]]:
    """Light and heavy waves in turn, so that the consumer is neither starved nor outrun.

    The pipeline waits for the first and for the last, which are the lightest.
    """
    loads = sorted((max(map(_load, wave)), at) for at, wave in enumerate(waves))
    mean, ends, middle = fsum(load for load, _ in loads) / len(loads), loads[:2], loads[2:]
    chosen, ahead = [], 0.0
    while middle:
        chosen.append(middle.pop(-1 if ahead >= (middle[-1][0] - mean) / 2 else 0))
        ahead += mean - chosen[-1][0]
    return [waves[at] for _, at in (*ends[:1], *chosen, *ends[1:])]


def _dealt(wave: list[Bin], loads: list[float]) -> list[Bin]:
    """By lane: the fullest bin goes to the one that has had least, which `loads` keeps count of."""
    lanes = sorted(range(len(loads)), key=loads.__getitem__)
    bins = dict(zip(lanes, sorted(wave, key=_load, reverse=True), strict=True))
    for lane, units in bins.items():
        loads[lane] += _load(units)
    return [bins[lane] for lane in range(len(loads))]
