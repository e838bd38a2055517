"""What holds for all of our patches."""

import ast
import re
from collections import defaultdict
from pathlib import Path

from packaging.version import Version

import mindspeed_ext
from mindspeed_ext.patching import Patch
from tests.ranks import run_ranks

PATCHES = Path(mindspeed_ext.__file__).parent / "patches"
SOURCES = sorted(PATCHES.parent.rglob("*.py"))


def gaps(patches):
    """Patches that end where no sibling begins, although one begins later.

    Siblings share a reason or a function. One that spans the gap has another target, and so
    does not close it.
    """
    families = defaultdict(list)
    for patch in (patch for patch in patches if patch.mode != "require"):
        families[patch.reason].append(patch)
        families[id(patch.fn)].append(patch)
    found = set()
    for siblings in families.values():
        starts = sorted(Version(patch.since) for patch in siblings if patch.since)
        for patch in siblings:
            later = [start for start in starts if patch.until and start >= Version(patch.until)]
            if later and later[0] != Version(patch.until):
                found.add(f"{patch.target}: {patch.until} to {later[0]}")
    return sorted(found)


def registered_gaps():
    from mindspeed_ext.megatron_adaptor import patch_manager

    return gaps(patch_manager.patches)


def test_no_release_falls_between_two_patches_for_one_fault():
    old = Patch("f", "old.name", abs, "wrap", "why", until="0.17")
    spanning = Patch("f", "other.name", abs, "wrap", "why")
    for fn, reason in ((abs, "reworded"), (min, "why")):
        new = Patch("f", "new.name", fn, "wrap", reason, since="0.19")
        assert gaps([old, spanning, new]) == ["old.name: 0.17 to 0.19"]
    assert gaps([old, Patch("f", "new.name", abs, "wrap", "why", since="0.17")]) == []
    assert run_ranks(registered_gaps, 1) == [[]]


def test_code_asks_for_a_change_by_name_and_not_for_a_release():
    literal = re.compile(r"""\b(at_least|has)\(\s*f?["']|\bVersion\(\s*release\.""")
    assert literal.search('if release.at_least("0.21"):')
    assert [str(file) for file in SOURCES if literal.search(file.read_text())] == []


def foreign_private_names(sources):
    """Private attributes, imports and names in strings that these sources use and do not define."""
    used, defined = set(), set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls"), ctx=ast.Store()):
                defined.add(node.attr)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.ImportFrom(names=names):
                used.update(alias.name for alias in names)
            case ast.Constant(value=str(name)) if re.fullmatch(r"(_[A-Z]+){2,}", name):
                used.add(name)
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                args=[_, ast.Constant(value=name), *_],
            ):
                used.add(name)
    return {name for name in used - defined if re.fullmatch(r"_[A-Za-z]\w*", str(name))}


def required_names():
    from mindspeed_ext.megatron_adaptor import patch_manager

    return {p.target.rpartition(".")[2] for p in patch_manager.patches if p.mode == "require"}


def test_every_private_name_that_a_wrapper_uses_is_declared():
    planted = "from m import _a\nx._b, vars(m)['_C_D'], hasattr(x, '_e')\nself._f = self._f"
    assert foreign_private_names([planted]) == {"_a", "_b", "_C_D", "_e"}
    used = foreign_private_names(file.read_text() for file in SOURCES if PATCHES in file.parents)
    others = {"_actions", "_C", "_distributed_c10d"}  # of argparse, and of torch_npu
    assert used - others - run_ranks(required_names, 1)[0] == set()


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
    assert [f"{file}: {name}" for file in SOURCES for name in closed(file.read_text())] == []
