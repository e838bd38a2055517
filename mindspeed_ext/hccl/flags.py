"""The HCCL flags, for training and for `mindspeed-ext plan`."""

import re
from argparse import ArgumentParser

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl import keys, names


def add_option_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("HCCL options").add_argument
    add(
        "--hccl-config",
        metavar="FILE",
        help="YAML that maps group names, and 'default', to torch_npu's hccl_config keys.",
    )
    add(
        "--hccl-group-buffer",
        metavar="LIST",
        help="Buffer sizes in MB, as in 'tp:64;pp:16'. Wins over files and adaptive sizes.",
    )
    add(
        "--hccl-op-mode",
        metavar="LIST",
        help="Where collectives are expanded (0 to 6), as in 'tp:3'. Wins over files.",
    )


def add_buffer_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("HCCL buffers").add_argument
    add(
        "--hccl-group-buffer-adaptive",
        action="store_true",
        help="Size each group's buffer to its largest message, up to HCCL's default size.",
    )
    add(
        "--hccl-ep-group-buffer-adaptive-factor",
        type=float,
        default=-1.0,
        metavar="F",
        help="The most tokens that one rank's experts receive, as a multiple of the mean. "
        "Default: size for the worst case.",
    )


def parse_list(flag: str, text: str | None, key: str) -> dict[str, keys.Options]:
    """Read `tp:64;pp:16`, with `;` or `,` between items, as values of `key` by group."""
    options: dict[str, keys.Options] = {}
    for item in filter(None, map(str.strip, re.split("[;,]", str(text or "")))):
        name, colon, value = item.partition(":")
        try:
            if not colon:
                raise ConfigError("expected group:value")
            group = names.group_name(name)
            if group in options:
                raise ConfigError(f"duplicate group: {group} is already set")
            options[group] = {key: keys.read_value(key, value.strip())}
        except ConfigError as error:
            raise ConfigError(f"{flag} {item!r}: {error}") from None
    return options
