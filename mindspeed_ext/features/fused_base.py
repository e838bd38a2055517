"""What the fused operators' features share."""

from argparse import ArgumentParser, Namespace
from typing import Any, ClassVar

from mindspeed_ext import settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.features.base import Feature
from mindspeed_ext.patching import PatchManager, PatchSet


def _captures_graphs(args: Namespace) -> bool:
    names = "enable_cuda_graph", "external_cuda_graph", "optimizer_cuda_graph", "cuda_graph_impl"
    return any(getattr(args, name, None) not in (None, False, "none") for name in names)


class FusedFeature(Feature):
    """On from level 1, or at any level by its MindSpeed flag. Decided anew on every call."""

    level = 1
    patch_sets: ClassVar[tuple[PatchSet, ...]]
    flag: ClassVar[str | None] = None
    #: False if it moves parameters or waits for the device, which a captured graph cannot follow.
    suits_cuda_graphs: ClassVar[bool] = True

    def register_args(self, parser: ArgumentParser) -> None:
        # Megatron's own parser already has --use-flash-attn.
        if self.flag and self.flag not in parser._option_string_actions:
            parser.add_argument_group(f"mindspeed_ext: {self.name}").add_argument(
                self.flag, action="store_true", help=f"{self.__doc__} On by default from level 1."
            )

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        for patch_set in self.patch_sets:
            patch_set.register(patch_manager, when=self._is_on_now)

    def is_on(self, args: Namespace) -> bool:
        if not self.suits_cuda_graphs and _captures_graphs(args):
            return False
        return self.in_level(args) or self._flag_given(args)

    def flag_needs(self, args: Namespace, name: str, values: tuple[Any, ...], option: str) -> None:
        """Refuse the flag if Megatron's argument `name` leaves the operator nothing to do."""
        if self._flag_given(args) and getattr(args, name, None) not in (None, *values):
            raise ConfigError(f"{self.flag} needs {option}, but {name} is {getattr(args, name)}")

    def _flag_given(self, args: Namespace) -> bool:
        return bool(self.flag and getattr(args, self.flag[2:].replace("-", "_"), False))

    def _is_on_now(self) -> bool:
        return self.is_on(settings.get())
