"""Ask the rulebook about this installation: its release, its device and its packages."""

import functools
import importlib.util
from collections.abc import Iterable

from mindspeed_ext import device, rules
from mindspeed_ext.device import usable
from mindspeed_ext.patches import release
from mindspeed_ext.process_groups.layout import Layout
from mindspeed_ext.rules import facts
from mindspeed_ext.rules.rule import Topic, Values


@functools.cache
def here() -> facts.Site:
    lacks = {name for name in facts.CUDA_PACKAGES if not usable(name)}
    lacks |= {name for name in facts.PACKAGES if not importlib.util.find_spec(name)}
    return facts.Site(release.version(), device.current().name, frozenset(lacks))


def check(
    values: Values, layout: Layout | None = None, topics: Iterable[Topic] = rules.TOPICS
) -> None:
    """Raise one error that names every rule which `values` breaks here."""
    rules.refuse(rules.broken(values, here(), layout, topics))
