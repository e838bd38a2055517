"""The flags of `--dist-train`, for training and for `mindspeed-ext plan`."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext.dist_train.config import Config
from mindspeed_ext.errors import ConfigError


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("dist-train").add_argument
    add(
        "--dist-train",
        action="store_true",
        help="Train each sub-model on its own ranks, with its own layout.",
    )
    add("--dist-train-config", metavar="FILE", help="YAML or JSON that lists the sub-models.")


def add_mm_model(parser: ArgumentParser) -> bool:
    """MindSpeed-MM's scripts define this flag themselves. Returns whether it was added."""
    if missing := "--mm-model" not in parser._option_string_actions:
        parser.add_argument(
            "--mm-model",
            metavar="FILE",
            help="MindSpeed-MM's model file, whose dist_config stands in for --dist-train-config.",
        )
    return missing


def read(args: Namespace) -> Config | None:
    """The config that the flags name, or None without `--dist-train`."""
    arg = vars(args).get
    if not arg("dist_train"):
        return None
    path = arg("dist_train_config") or arg("mm_model")
    if not path:
        raise ConfigError("--dist-train needs --dist-train-config FILE or --mm-model FILE.")
    from mindspeed_ext.dist_train import config_file  # imports PyYAML and pydantic

    return config_file.read(str(path))
