"""What holds for all of our patches."""

import ast
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from packaging.version import Version

import mindspeed_ext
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


def _wrappers(tree):
    """Functions under `@PATCHES.wrap(...)`, or given to `PATCHES.wrap(...)(function)`."""

    def is_wrap(node):
        return isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "wrap"

    nodes = list(ast.walk(tree))
    calls = (node for node in nodes if isinstance(node, ast.Call) and is_wrap(node.func))
    named = {ast.unparse(call.args[0]) for call in calls}
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and (
            node.name in named or any(map(is_wrap, node.decorator_list))
        ):
            yield node


def _passes_on(wrapper):
    """It takes any argument and reads them all, and no call of the original leaves them out."""
    rest = wrapper.args.vararg, wrapper.args.kwarg
    inside = [node for statement in wrapper.body for node in ast.walk(statement)]
    read = {node.id for node in inside if isinstance(node, ast.Name)}
    original = [*wrapper.args.posonlyargs, *wrapper.args.args][0].arg
    if original not in read:  # it stands in for the target, and an unknown argument fails loudly
        return True
    calls = [n for n in inside if isinstance(n, ast.Call) and ast.unparse(n.func) == original]
    spread = (any(keyword.arg is None for keyword in call.keywords) for call in calls)
    return all(rest) and all(argument.arg in read for argument in rest) and all(spread)


def closed(source):
    return [wrapper.name for wrapper in _wrappers(ast.parse(source)) if not _passes_on(wrapper)]


def test_every_wrapper_passes_on_the_arguments_that_it_does_not_know():
    """By the source, because some wrappers exist on one device or one release only."""
    planted = """
@P.wrap("a")
def takes_none(original, x): return original(x)
@P.wrap("b")
def drops_them(original, x, *args, **kwargs): return original(x, *args)
def right(original, *args, **kwargs): return original(*args, **kwargs)
def on_one_path(original, *args, **kwargs): return original(*args, **kwargs) or original()
P.wrap("c")(right), P.wrap("d")(on_one_path)
"""
    assert closed(planted) == ["takes_none", "drops_them", "on_one_path"]
    files = sorted(Path(mindspeed_ext.__file__).parent.rglob("*.py"))
    assert [f"{file}: {name}" for file in files for name in closed(file.read_text())] == []
