"""What holds for all of our patches."""

from collections import defaultdict
from itertools import pairwise

from packaging.version import Version

from tests.docs.tables import registered
from tests.ranks import run_ranks

FIRST, LAST = Version("0"), Version("999")


def gaps(patches):
    """Releases that lie between the ranges of patches with one reason, and so get none of them."""
    siblings = defaultdict(list)
    for _, reason, since, until, _ in patches:
        siblings[reason].append((Version(since or str(FIRST)), Version(until or str(LAST))))
    found = []
    for reason, ranges in siblings.items():
        reached = FIRST
        for (_, end), (start, _) in pairwise(sorted(ranges)):
            if start > (reached := max(reached, end)):
                found.append(f"{reached} to {start}: {reason}")
    return found


def test_no_release_falls_between_two_patches_for_one_fault():
    planted = [("f", "why", None, "0.17", "old.name"), ("f", "why", "0.19", None, "new.name")]
    assert gaps(planted) == ["0.17 to 0.19: why"]
    assert gaps(run_ranks(registered, 1)[0]) == []
