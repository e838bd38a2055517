"""The base class of every feature."""

from argparse import ArgumentParser, Namespace
from typing import ClassVar

from mindspeed_ext.patching import PatchManager, PatchSet


class Feature:
    """Override what you need. Each step runs for all features before the next one starts."""

    name: ClassVar[str]
    #: The lowest `--optimization-level` that includes this feature.
    level: ClassVar[int] = 2
    #: What `register_patches` registers, in this order, unless it is overridden.
    patch_sets: ClassVar[tuple[PatchSet, ...]] = ()

    def register_args(self, parser: ArgumentParser) -> None:
        """Add flags to Megatron's parser."""

    def prepare_args(self, args: Namespace) -> None:
        """Change or refuse arguments before Megatron validates them and derives others."""

    def validate_args(self, args: Namespace) -> None:
        """Raise ConfigError for what cannot work. Runs after Megatron's own validation.

        Without `megatron.training`, `args` holds only the features' flags and what `repatch` was
        given. Change no state here: a later feature may still refuse.
        """

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        """Register patches. Runs at import, with default flags, and again after validation.

        The patches of the later run take the place of the earlier ones.
        """
        for patch_set in self.patch_sets:
            patch_set.register(patch_manager)

    def in_level(self, args: Namespace) -> bool:
        """Whether `--optimization-level` includes this feature."""
        return bool(args.optimization_level >= self.level)
