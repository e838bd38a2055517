"""The rulebook: what excludes what, on which releases and devices, and why. It needs no torch."""

from collections.abc import Iterable

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.process_groups.layout import Layout
from mindspeed_ext.rules.book import TOPICS
from mindspeed_ext.rules.facts import Site, derive
from mindspeed_ext.rules.rule import Topic, Values

_ANYWHERE = Site()


def broken(
    values: Values,
    site: Site = _ANYWHERE,
    layout: Layout | None = None,
    topics: Iterable[Topic] = TOPICS,
) -> list[str]:
    """A sentence for each rule that `values` breaks: arguments, or the fields of a config.

    A rule that asks about something unknown is not broken.
    """
    known = {**values, **derive(values, site, layout)}
    found = (text for topic in topics for rule in topic.rules for text in rule.problems(known))
    return list(dict.fromkeys(found))


def refuse(problems: list[str]) -> None:
    if len(problems) > 1:
        raise ConfigError("\n  ".join([f"{len(problems)} rules are broken:", *problems]))
    if problems:
        raise ConfigError(problems[0])


def names() -> set[str]:
    """The arguments and facts that the rules read."""
    rules = (rule for topic in TOPICS for rule in topic.rules)
    return {name for rule in rules for each in rule.refused + rule.when for name in each.names}
