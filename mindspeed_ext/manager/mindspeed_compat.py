"""On top of MindSpeed, which keeps the device layer, the fused operators and its other features."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from mindspeed_ext import device, rules, settings
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.features.base import Feature
from mindspeed_ext.manager import values
from mindspeed_ext.manager.mindspeed_flags import FLAGS
from mindspeed_ext.manager.runner import FeatureRunner
from mindspeed_ext.patches.frameworks import mindspeed
from mindspeed_ext.patching import Call, PatchManager, PatchSet
from mindspeed_ext.rules import book
from mindspeed_ext.utils.flags import flag

_FEATURES = ("process-groups", "expert-groups", "hccl-options", "hccl-buffers")
#: The flags that we serve here. The others are MindSpeed's, or refused.
_SERVED = (
    "expert_parallel_order",
    "hccl_config",
    "hccl_group_buffer",
    "hccl_op_mode",
    "hccl_group_buffer_adaptive",
    "hccl_ep_group_buffer_adaptive_factor",
)
_REGENERATED = (
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "expert_parallel_order",
)


class MindSpeedRunner(FeatureRunner):
    """Our features see only the flags that they serve here; the rest stay at their defaults."""

    topics = (book.LAYOUT,)

    def __init__(self, features: list[Feature], patch_manager: PatchManager) -> None:
        if (device_name := device.current().name) != "npu":
            raise ConfigError(f"MindSpeed is loaded, so the device must be npu, not {device_name}")
        super().__init__(features, patch_manager)
        self.features = [feature for feature in features if feature.name in _FEATURES]
        self._own_patches = {
            "arguments": self._own_patches["arguments"],
            "mindspeed": self._patches(),
        }
        #: Megatron's arguments, where its parser has run.
        self._args = Namespace()
        #: All that MindSpeed's `repatch` has been given, and so keeps.
        self._theirs: dict[str, Any] = {}

    def register_args(self, parser: ArgumentParser) -> None:
        """MindSpeed adds its flags later, so ours wait for `complete_parser`."""

    def complete_parser(self, parser: ArgumentParser) -> None:
        group, taken = parser.add_argument_group("mindspeed_ext"), set(values.actions(parser))
        for action in self.parser._actions:
            if taken.isdisjoint([action.dest, *map(values.name_of, action.option_strings)]):
                group._add_action(action)

    def check_unknown(self, words: list[str]) -> None:
        """MindSpeed has taken the flags that it implements."""

    def prepare_args(self, args: Namespace) -> None:
        self._refuse_mixes(vars(args))
        super().prepare_args(self._seen(vars(args)))

    def adopt(self, args: Namespace) -> None:
        super().adopt(self._seen(vars(args)))
        self._args = args

    def repatch(self, mapping: Mapping[str, Any], over_command_line: bool = True) -> None:
        """Check our part of `mapping`, hand all of it to MindSpeed, and go on top again."""
        given = {values.name_of(str(key)): value for key, value in mapping.items()}
        parsed = self._command_line[1] if self._command_line and over_command_line else {}
        self._refuse_mixes(
            vars(self._args) | self._theirs | {n: parsed.get(n) for n in _SERVED} | given
        )
        served = {name: value for name, value in given.items() if name in _SERVED}
        args = self._seen(given | parsed | self.given(served))
        self._check_change(args, vars(args))
        theirs = {n: given[n] for n in given if n not in _SERVED and not self._only_ours(n)}
        with self.patch_manager.lifted():  # its repatch would overwrite ours
            mindspeed.repatch(theirs)
        self._theirs |= theirs
        self._switch_to(args)

    def _only_ours(self, name: str) -> bool:
        own = name in values.actions(self.parser) and flag(name) not in FLAGS
        return own and not mindspeed.is_megatrons(name)

    def _seen(self, given: dict[str, Any]) -> Namespace:
        served = {name: given[name] for name in _SERVED if name in given}
        return Namespace(**given | vars(self.defaults()) | served | {"cp_comm_type": None})

    def _refuse_mixes(self, given: dict[str, Any]) -> None:
        reasons = [
            f"{flag(name)} is ours alone, and cannot run beside MindSpeed: it needs our layers."
            for name, usual in vars(self.defaults()).items()
            if self._only_ours(name)
            and name not in _SERVED
            and given.get(name) not in (None, usual)
        ]
        rules.refuse(reasons + rules.broken(given, topics=[book.BESIDE]))

    def _patches(self) -> PatchSet:
        patch_set = PatchSet()

        @patch_set.replace(mindspeed.REPATCH, reason="MindSpeed would overwrite our patches.")
        def repatch(args: Mapping[str, Any]) -> None:
            self.repatch(dict(args.items()))

        @patch_set.wrap(
            "mindspeed_ext.patches.expert_groups.regenerate.regenerate",
            reason="The settings are a copy here, and Megatron's arguments need the new sizes too.",
        )
        def regenerate(original: Call, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            for name in _REGENERATED:
                if name in self._args:
                    setattr(self._args, name, getattr(settings.get(), name))

        return patch_set
