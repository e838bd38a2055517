"""Join Megatron's argument parsing and validation."""

import re
from argparse import ArgumentParser, Namespace
from typing import Any, Protocol

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import Call, PatchSet, bind


class Steps(Protocol):
    def register_args(self, parser: ArgumentParser) -> None: ...
    def complete_parser(self, parser: ArgumentParser) -> None: ...
    def check_unknown(self, words: list[str]) -> None: ...
    def prepare_args(self, args: Namespace) -> None: ...
    def adopt(self, args: Namespace) -> None: ...


def _join_parsing(parser: ArgumentParser, steps: Steps) -> None:
    """The script and other packages add their flags after us. Only parsing comes later still."""
    parse = parser.parse_known_args

    def parse_known_args(*args: Any, **kwargs: Any) -> tuple[Namespace, list[str]]:
        steps.complete_parser(parser)
        known, unknown = parse(*args, **kwargs)
        steps.check_unknown(unknown)
        return known, unknown

    vars(parser)["parse_known_args"] = parse_known_args


def patches(steps: Steps) -> PatchSet:
    patch_set = PatchSet()

    @patch_set.wrap(
        "megatron.training.arguments.add_megatron_arguments",
        reason="Adds our flags to Megatron's parser.",
    )
    def add_arguments(original: Call, *args: Any, **kwargs: Any) -> Any:
        parser = original(*args, **kwargs)
        steps.register_args(parser)
        _join_parsing(parser, steps)
        return parser

    @patch_set.wrap(
        "megatron.training.arguments.validate_args",
        reason="Validates our flags with Megatron's, and makes them the current settings.",
    )
    def validate(original: Call, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(original, args, kwargs).arguments["args"]
        steps.prepare_args(arguments)
        result = original(*args, **kwargs)
        steps.adopt(arguments)
        return result

    @patch_set.wrap(
        "megatron.training.arguments.add_megatron_arguments",
        reason="A bare % in a help text breaks `--help`.",
        since="0.17",
        until="0.21",
    )
    def escape_help(original: Call, *args: Any, **kwargs: Any) -> Any:
        parser = original(*args, **kwargs)
        for action in parser._actions:
            action.help = action.help and re.sub(r"%%|%(?!\()", "%%", action.help)
        return parser

    @patch_set.replace(
        "megatron.training.yaml_arguments.load_yaml",
        reason="`--yaml-cfg` discards the command line, and our flags with it.",
    )
    def refuse_yaml(*args: Any, **kwargs: Any) -> None:
        raise ConfigError("--yaml-cfg is not supported: it would discard mindspeed_ext's flags")

    return patch_set
