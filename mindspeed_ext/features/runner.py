"""Take all features through their steps."""

from argparse import ArgumentParser, Namespace

from mindspeed_ext import settings
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches import arguments
from mindspeed_ext.patching import PatchManager


class FeatureRunner:
    def __init__(self, features: list[Feature], patch_manager: PatchManager) -> None:
        self.features, self.patch_manager = features, patch_manager
        self._argument_patches = arguments.patches(self)

    def defaults(self) -> Namespace:
        """The features' flags, at their defaults."""
        parser = ArgumentParser(add_help=False)
        self.register_args(parser)
        return parser.parse_args([])

    def register_args(self, parser: ArgumentParser) -> None:
        for feature in self.features:
            feature.register_args(parser)

    def prepare_args(self, args: Namespace) -> None:
        for name, value in vars(self.defaults()).items():
            vars(args).setdefault(name, value)  # arguments read from a checkpoint may lack ours
        for feature in self.features:
            feature.prepare_args(args)

    def adopt(self, args: Namespace) -> None:
        """Validate `args`, make them the current settings, and patch accordingly."""
        for feature in self.features:
            feature.validate_args(args)
        self.install(args)

    def install(self, args: Namespace) -> None:
        settings.use(args)
        with self.patch_manager.feature("arguments"):
            self._argument_patches.register(self.patch_manager)
        for feature in self.features:
            with self.patch_manager.feature(feature.name):
                feature.register_patches(self.patch_manager, args)
        self.patch_manager.apply_patches()
