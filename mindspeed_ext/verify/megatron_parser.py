"""Read a launch line as the installed Megatron would: with its defaults, spellings and checks."""

from argparse import ArgumentParser
from typing import NoReturn

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.local_ranks import run_ranks
from mindspeed_ext.megatron_flags import spelling
from mindspeed_ext.patches import release
from mindspeed_ext.verify import flags
from mindspeed_ext.verify.flags import Values


def read(words: list[str]) -> tuple[Values, set[str]]:
    """The values of the flags that `verify` acts on, and all of Megatron's spellings of them."""
    (result,) = run_ranks(_read_or_explain, 1, words)  # this process stays free of Megatron
    if isinstance(result, str):
        raise ConfigError(result)
    return result


def _read_or_explain(words: list[str]) -> tuple[Values, set[str]] | str:
    try:
        return _read(words)
    except ConfigError as error:
        return str(error)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"megatron-core {release.version()} refuses {message}")


def _read(words: list[str]) -> tuple[Values, set[str]]:
    from megatron.training.arguments import add_megatron_arguments

    parser = add_megatron_arguments(_Parser(allow_abbrev=False))
    args, unknown = parser.parse_known_args(words)
    actions, values, followed = parser._option_string_actions, {}, set()
    for name in flags.NAMES:
        if action := actions.get(spelling(name)):
            value = getattr(args, action.dest)
            values[name] = (value == action.const or None) if action.nargs == 0 else value
            followed.add(action.dest)
        elif any(word.partition("=")[0] == spelling(name) for word in unknown):
            raise ConfigError(f"megatron-core {release.version()} has no flag {spelling(name)}.")
    return values, {flag for flag, action in actions.items() if action.dest in followed}
