"""The `mindspeed-ext` command. Each sub-command is a module with `main(argv) -> int`."""

import argparse
import importlib
import sys

from mindspeed_ext import __version__
from mindspeed_ext.errors import ConfigError

COMMANDS = {
    "demo": "train a small MoE GPT on two ranks",
    "doctor": "check the device, the versions, the environment and the patches",
    "plan": "show a job's process groups, HCCL options and buffer memory",
    "verify": "train a tiny model under a job's layout, and compare it with one process",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="mindspeed-ext")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    try:
        return int(importlib.import_module(f"{__name__}.{command}").main(argv[1:]))
    except ConfigError as error:
        print(f"mindspeed-ext {command}: {error}", file=sys.stderr)
        return 2
