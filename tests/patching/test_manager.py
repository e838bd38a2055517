import inspect
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mindspeed_ext.patching import PatchError, PatchManager, PatchSet, State, bind


def double(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


def tag(text):
    return lambda original, *args: original(*args) + text


@pytest.mark.parametrize("imported_first", [[], ["core"], ["core", "user"]])
def test_a_function_and_its_renamed_alias_are_patched_and_restored(
    manager, package, imported_first
):
    for module in imported_first:
        package.load(module)
    manager.register_patch(package / "core.add", double, mode="wrap")
    manager.apply_patches()
    assert (package / "core" in sys.modules) == bool(imported_first)
    user, core = package.load("user"), package.load("core")
    assert core.add(1) == user.plus(1) == 4
    assert (core.add.__name__, core.add.__doc__) == ("add", "Adds.")
    assert list(inspect.signature(core.add).parameters) == ["a", "b"]

    manager.remove_patches()
    assert user.plus is core.add
    assert not hasattr(core.add, "__wrapped__")
    assert core.add(1) == user.table["add"](1) == 2


def test_a_function_of_the_library_that_was_stored_before_its_patch_follows_it(package):
    manager = PatchManager("megatron-core", "0.16.1", package=package.name)
    stored = package.load("user").table["add"]
    for _ in range(2):
        manager.register_patch(package / "core.add", double, mode="wrap")
        manager.apply_patches()
        assert (stored(1), stored(1, b=2), package.load("core").add(1)) == (4, 6, 4)
        assert str(inspect.signature(stored)) == "(a, b=1)"
        manager.remove_patches()
        assert package.load("core").add is stored
        assert (stored(1), vars(stored), str(inspect.signature(stored))) == (2, {}, "(a, b=1)")


def test_an_alias_taken_in_a_circular_import_is_patched(manager, package):
    manager.register_patch(package / "cycle_a.f", double, mode="wrap")
    manager.apply_patches()
    assert package.load("cycle_a").cycle_b.g() == "ff"


@pytest.mark.parametrize("imported_first", [False, True])
def test_every_kind_of_method(manager, package, imported_first):
    if imported_first:
        package.load("core")
    for name in ("method", "static", "name", "inherited"):
        manager.register_patch(package / f"core.Thing.{name}", double, mode="wrap")
    manager.apply_patches()
    core = package.load("core")
    child = type("Child", (core.Thing,), {})
    assert (child().method(3), child().static(3), child.static(3)) == (6, 6, 6)
    assert child.name() == "ChildChild"
    assert (child().inherited(), core.Base().inherited()) == ("inherited" * 2, "inherited")

    manager.remove_patches()
    assert (child().method(3), child().static(3), child.name()) == (3, 3, "Child")
    assert "inherited" not in vars(core.Thing)


def test_classes_and_values_are_replaced_but_equal_values_are_not(manager, package):
    user, core = package.load("user"), package.load("core")
    thing, other = core.Thing, type("Other", (), {})
    manager.register_patch(package / "core.Thing", other, mode="replace")
    manager.register_patch(package / "core.LIMIT", 5, mode="replace")
    manager.register_patch(package / "core.NEW", 6, mode="replace", create=True)
    manager.apply_patches()
    assert (user.Item, core.LIMIT, core.NEW, user.OTHER) == (other, 5, 6, True)

    manager.remove_patches()
    assert (user.Item, core.Thing, core.LIMIT) == (thing, thing, True)
    assert not hasattr(core, "NEW")


def test_aliases_can_be_left_alone(manager, package):
    user = package.load("user")
    manager.register_patch(package / "user.plus", double, mode="wrap", aliases=False)
    manager.apply_patches()
    assert (user.plus(1), package.load("core").add(1)) == (4, 2)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(orders=st.lists(st.integers(-2, 2), max_size=6), replace_at=st.integers(0, 6))
def test_wrappers_stack_over_the_replacement_by_order_then_registration(
    package, orders, replace_at
):
    manager, target = PatchManager("host", "1"), package / "core.add"
    calls = [{"fn": tag(str(i)), "mode": "wrap", "order": order} for i, order in enumerate(orders)]
    calls.insert(replace_at, {"fn": lambda: "r", "mode": "replace"})
    for call in calls * 2:
        manager.register_patch(target, **call)
        manager.apply_patches()
    expected = "".join(map(str, sorted(range(len(orders)), key=orders.__getitem__)))
    assert package.load("core").add() == "r" + expected
    manager.remove_patches()
    assert package.load("core").add(1) == 2


def test_a_feature_that_registers_again_keeps_its_place_and_drops_its_old_patches(manager, package):
    for feature, text in [("a", "1"), ("b", "2"), ("a", "3")]:
        with manager.feature(feature):
            manager.register_patch(package / "core.add", tag(text), mode="wrap")
        manager.apply_patches()
    assert package.load("core").add("x", "y") == "xy32"


def test_a_condition_is_asked_on_every_call(manager, package):
    on = []
    manager.register_patch(package / "core.add", double, mode="wrap", when=lambda: bool(on))
    manager.apply_patches()
    (patch,) = manager.patches
    assert manager.state(patch) is State.WAITING
    manager.import_targets()
    assert (manager.state(patch), package.load("core").add(1)) == (State.OFF, 2)
    on.append(True)
    assert (manager.state(patch), package.load("core").add(1)) == (State.ACTIVE, 4)


def test_patches_for_other_releases_are_passed_over(manager, package):
    for releases in ({"until": "0.16.1"}, {"since": "0.17"}):
        manager.register_patch(package / "core.gone", double, mode="wrap", **releases)
    manager.register_patch(package / "core.add", double, mode="wrap", since="0.16", until="0.17")
    manager.apply_patches()
    assert package.load("core").add(1) == 4
    states = [manager.state(patch) for patch in manager.patches]
    assert states == [State.OTHER_RELEASE, State.OTHER_RELEASE, State.ACTIVE]


def test_a_moved_target_is_followed_from_release_to_release(manager, package):
    patches = PatchSet()
    moved = {"0.14": package / "core.add", "0.17": package / "core.newer"}
    patches.wrap(package / "core.older", moved=moved, reason="why", until="0.21")(double)
    patches.register(manager, since="0.13")
    manager.apply_patches()
    assert package.load("core").add(1) == 4
    ranges = [(patch.since, patch.until) for patch in manager.patches]
    assert ranges == [("0.13", "0.14"), ("0.14", "0.17"), ("0.17", "0.21")]
    with pytest.raises(PatchError, match="follows one target"):
        patches.wrap("a.f", "b.f", moved=moved, reason="why")


def test_an_optional_package_may_be_absent(package):
    manager = PatchManager("host", "1", optional=(package / "extra",))
    manager.register_patch(package / "extra.module.f", double, mode="wrap")
    manager.apply_patches()
    manager.import_targets()
    assert manager.state(manager.patches[0]) is State.NOT_INSTALLED


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize("target", ["core.gone", "core.Gone.f", "core.Thing.gone", "gone.f"])
@pytest.mark.parametrize("mode", ["wrap", "require"])
def test_a_missing_target_names_feature_target_and_version(
    manager, package, target, imported_first, mode
):
    if imported_first:
        package.load("core")
    with manager.feature("fancy"):
        manager.register_patch(package / target, double, mode=mode)
    with pytest.raises(PatchError, match=rf"'fancy'.*{package / target} on megatron-core 0\.16\.1"):
        manager.apply_patches()
        package.load("core")


def test_a_required_name_is_left_as_it_is(manager, package):
    patches = PatchSet()
    names = ("add", "LIMIT", "Thing.inherited", "Thing._size", "Thing._annotated")
    patches.require(*(package / f"core.{name}" for name in names), reason="used")
    patches.register(manager)
    manager.register_patch(package / "core.cached", double, mode="wrap")
    manager.register_patch(package / "core.cached", None, mode="require")
    manager.apply_patches()
    assert {manager.state(patch) for patch in manager.patches} == {State.WAITING}
    core = package.load("core")
    assert {manager.state(patch) for patch in manager.patches} == {State.ACTIVE}
    assert (core.LIMIT, core.cached(1)) == (True, 2)
    assert not hasattr(core.add, "__wrapped__")


def test_a_missing_package_is_an_error_at_once(manager):
    manager.register_patch("no_such_package.f", double, mode="wrap")
    with pytest.raises(PatchError, match="there is no module no_such_package"):
        manager.apply_patches()


@pytest.mark.parametrize("second", ["core.add", "user.plus"])
def test_two_replacements_name_both_features(manager, package, second):
    package.load("user")
    with pytest.raises(PatchError, match=r"'late'.* on megatron-core 0\.16\.1: feature 'early'"):
        for feature, target in [("early", "core.add"), ("late", second)]:
            with manager.feature(feature):
                manager.register_patch(package / target, lambda: 0, mode="replace")
        manager.apply_patches()


def test_the_mode_must_be_stated_and_fit_the_target(manager, package):
    with pytest.raises(TypeError, match="mode"):
        manager.register_patch(package / "core.add", double)
    with pytest.raises(PatchError, match="'wrap', 'replace' or 'require'"):
        manager.register_patch(package / "core.add", double, mode="wrapper")
    package.load("core")
    manager.register_patch(package / "core.Thing", double, mode="wrap")
    with pytest.raises(PatchError, match="not a function"):
        manager.apply_patches()


def test_stacked_wrappers_bind_against_the_original_signature(manager, package):
    patches = PatchSet()

    @patches.wrap(package / "core.add", reason="outer", order=1)
    def set_b(original, *args, **kwargs):
        call = bind(original, args, kwargs)
        call.arguments["b"] += 10
        return original(*call.args, **call.kwargs)

    patches.wrap(package / "core.add", package / "core.cached", reason="inner")(double)
    patches.register(manager)
    manager.apply_patches()
    core = package.load("core")
    assert core.add(a=1) == 24
    assert (core.cached(1), core.cached.cache_info().misses) == (2, 1)
