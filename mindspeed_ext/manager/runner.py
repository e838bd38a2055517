"""Take all features through their steps."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.features.base import Feature
from mindspeed_ext.manager import mindspeed_flags, repatch_checks, values
from mindspeed_ext.patches import site
from mindspeed_ext.patches.compatibility import arguments
from mindspeed_ext.patches.frameworks import configs
from mindspeed_ext.patching import PatchManager
from mindspeed_ext.rules import book, facts
from mindspeed_ext.utils.flags import flag
from mindspeed_ext.utils.spelling import nearest

#: Without a command line, the program saves and builds its config by itself.
_OF_THE_LOOP = dict.fromkeys(("async_save", "group_query_attention"))


class FeatureRunner:
    #: The parts of the rulebook that hold.
    topics = book.TOPICS

    def __init__(self, features: list[Feature], patch_manager: PatchManager) -> None:
        self.features, self.patch_manager = features, patch_manager
        #: The features' flags alone.
        self.parser = ArgumentParser("mindspeed_ext", add_help=False)  # named: argv may be empty
        for feature in features:
            feature.register_args(self.parser)
        self._own_patches = {"arguments": arguments.patches(self), "configs": configs.patches(self)}
        #: Megatron's arguments, where its parser has run, and what they held at the time.
        self._command_line: tuple[Namespace, dict[str, Any]] | None = None
        #: The same before anything was derived from them, which is what the rules are about.
        self._as_given: dict[str, Any] = {}
        self._groups = repatch_checks.Groups(vars(self.defaults()))

    def defaults(self) -> Namespace:
        """The features' flags, at their defaults."""
        return self.parser.parse_args([])

    def register_args(self, parser: ArgumentParser) -> None:
        for feature in self.features:
            feature.register_args(parser)

    def complete_parser(self, parser: ArgumentParser) -> None:
        """Runs when everybody else has added their flags."""

    def check_unknown(self, words: list[str]) -> None:
        """`words` are what Megatron's parser left of the command line."""
        mindspeed_flags.refuse(word.partition("=")[0] for word in words if word.startswith("--"))

    def prepare_args(self, args: Namespace) -> None:
        for name, value in vars(self.defaults()).items():
            vars(args).setdefault(name, value)  # arguments read from a checkpoint may lack ours
        site.check(vars(args), facts.layout_of(vars(args)), self.topics)
        self._as_given = dict(vars(args))
        for feature in self.features:
            feature.prepare_args(args)

    def validate(self, args: Namespace) -> None:
        for feature in self.features:
            feature.validate_args(args)

    def adopt(self, args: Namespace) -> None:
        """Validate Megatron's `args`, make them the current settings, and patch accordingly."""
        self.validate(args)
        if self._command_line is None:
            repatch_checks.warn_of_dropped(vars(self.defaults()), vars(args))
        self._switch_to(args)
        self._command_line = args, dict(vars(args))

    def repatch(self, mapping: Mapping[str, Any], over_command_line: bool = True) -> None:
        """Make the settings `mapping` over the command line, if any, or else over the defaults."""
        ours, others = self.read(mapping)
        command_line = self._command_line if over_command_line else None
        if command_line is None:
            args = Namespace(**configs.as_arguments(others) | vars(ours))
            self._check_change(args, vars(args) | _OF_THE_LOOP)
            self._switch_to(args)
        else:
            self._overlay(*command_line, self.given(mapping))
        self._command_line = command_line

    def _overlay(self, args: Namespace, parsed: dict[str, Any], given: dict[str, Any]) -> None:
        """In place, because Megatron goes on reading and writing `args`."""
        repatch_checks.refuse_after_parsing(parsed, given)
        flags = {name: parsed.get(name, usual) for name, usual in vars(self.defaults()).items()}
        before = dict(vars(args))
        trial = Namespace(**before | flags | given)
        self._check_change(trial, self._as_given | flags | given)
        self._switch_to(trial)
        vars(args).update(vars(trial))
        settings.use(args)

    def _check_change(self, args: Namespace, as_given: Mapping[str, Any]) -> None:
        site.check(as_given, topics=self.topics)
        self.validate(args)
        self._groups.check(vars(args))

    def read(self, mapping: Mapping[str, Any]) -> tuple[Namespace, dict[str, Any]]:
        """Our flags as `mapping` sets them, and its other keys."""
        ours, others = values.read(self.parser, mapping)
        mindspeed_flags.refuse(configs.without_fields(mindspeed_flags.switched_on(others)))
        return ours, others

    def given(self, mapping: Mapping[str, Any]) -> dict[str, Any]:
        """Only those of our flags that `mapping` sets."""
        ours, known = self.read(mapping)[0], values.actions(self.parser)
        names = (values.name_of(str(key)) for key, value in mapping.items() if value is not None)
        return {known[n].dest: getattr(ours, known[n].dest) for n in names if n in known}

    def is_flag(self, name: str) -> bool:
        """Whether `name` is that of a flag of ours or of MindSpeed's."""
        return name in values.actions(self.parser) or flag(name) in mindspeed_flags.FLAGS

    def misspelt(self, mapping: Mapping[str, Any]) -> list[str]:
        """A sentence for each key that is almost one of our flags."""
        ours = list(vars(self.defaults()))
        names = (values.name_of(str(key)) for key in mapping)
        return [
            f"there is no flag {name}; did you mean {close}?"
            for name in names
            if (close := nearest(name, ours, cutoff=0.9))
            and not self.is_flag(name)
            and configs.without_fields([name])
        ]

    def _switch_to(self, args: Namespace) -> None:
        before = settings.get()
        try:
            self.install(args)
        except BaseException:
            self.install(before)
            raise

    def install(self, args: Namespace) -> None:
        settings.use(args)
        for name, patch_set in self._own_patches.items():
            with self.patch_manager.feature(name):
                patch_set.register(self.patch_manager)
        for feature in self.features:
            with self.patch_manager.feature(feature.name):
                feature.register_patches(self.patch_manager, args)
        self.patch_manager.apply_patches()
