"""Combine files, flags and adaptive sizes into each group's options."""

from argparse import Namespace
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from math import isfinite

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.hccl import buffers, flags, keys
from mindspeed_ext.hccl.job import JobShape
from mindspeed_ext.hccl.names import DEFAULT, INHERITS, LONE_GROUPS
from mindspeed_ext.hccl.traffic import Traffic
from mindspeed_ext.process_groups.layout import Layout

ByGroup = dict[str, keys.Options]
_FACTOR = "--hccl-ep-group-buffer-adaptive-factor"


@dataclass(frozen=True)
class HcclConfig:
    """What the user asked for, checked. `sized_for` adds the adaptive sizes."""

    files: ByGroup
    flags: ByGroup
    job: JobShape
    adaptive: bool
    imbalance: float
    empty_files: list[str]
    sizes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_args(cls, args: Namespace, nccl_path: str | None = None) -> "HcclConfig":
        """`nccl_path` stands in for `--nccl-communicator-config-path`."""
        arg = vars(args).get
        paths = (nccl_path or arg("nccl_communicator_config_path"), arg("hccl_config"))
        imbalance = arg("hccl_ep_group_buffer_adaptive_factor") or -1.0
        if not (isinstance(imbalance, int | float) and isfinite(imbalance)):
            raise ConfigError(f"{_FACTOR} must be a finite number, not {imbalance!r}.")
        files = {str(path): _read(path) for path in paths if path is not None}
        return cls(
            files=_merge(*files.values()),
            flags=_merge(
                flags.parse_list("--hccl-group-buffer", arg("hccl_group_buffer"), keys.BUFFER),
                flags.parse_list("--hccl-op-mode", arg("hccl_op_mode"), keys.OP_MODE),
            ),
            job=JobShape.from_args(args),
            adaptive=bool(arg("hccl_group_buffer_adaptive")),
            imbalance=imbalance,
            empty_files=[path for path, groups in files.items() if not any(groups.values())],
        )

    def sized_for(self, layout: Layout) -> "HcclConfig":
        if not self.adaptive:
            return self
        self.job.check_shape()
        sizes = buffers.adaptive_mb(Traffic(layout, self.job, self.imbalance))
        return replace(self, sizes=sizes | dict.fromkeys(LONE_GROUPS, 1))

    def with_options(self, group: str, options: dict[str, object]) -> "HcclConfig":
        """Add options that a program passed for `group`. They count as flags."""
        named = {keys.key_name(key): str(value) for key, value in options.items()}
        checked = {key: keys.read_value(key, text) for key, text in named.items()}
        return replace(self, flags=_merge(self.flags, {group: checked}))

    def hccl(self, group: str) -> keys.Options:
        """The `hccl_config` of `group`."""
        return {keys.LABEL: group} | self._options(group, keys.HCCL_KEYS)

    def nccl(self, group: str) -> keys.Options:
        """What Megatron's `get_nccl_options` should see for `group`."""
        return self._options(group, keys.NCCL_KEYS)

    def _options(self, group: str, wanted: Collection[str]) -> keys.Options:
        like = INHERITS.get(group, group)
        weakest_first: tuple[keys.Options, ...] = (
            self.files.get(DEFAULT, {}),
            {keys.BUFFER: self.sizes[like]} if like in self.sizes else {},
            *(self.files.get(name, {}) for name in (like, group)),
            *(self.flags.get(name, {}) for name in (DEFAULT, like, group)),
        )
        return {k: v for options in weakest_first for k, v in options.items() if k in wanted}

    def notes(self, groups: Collection[str], device: str) -> list[str]:
        """One line for each kind of setting that has no effect on a job with `groups`."""
        given = _merge(self.files, self.flags)
        given_keys = {key for options in given.values() for key in options}
        notes = [f"{path} holds no options." for path in self.empty_files]
        if absent := [name for name in given if name != DEFAULT and name not in groups]:
            notes.append(
                f"This job has no group named {', '.join(absent)}; those options go unused."
            )
        if device != "cuda" and (nccl_only := sorted(given_keys & keys.NCCL_KEYS.keys())):
            notes.append(f"NCCL-only keys have no effect on {device}: {', '.join(nccl_only)}.")
        if device != "npu" and (self.adaptive or given_keys & keys.HCCL_KEYS.keys()):
            notes.append(f"The HCCL options are valid, and have no effect on {device}.")
        if self.imbalance > 0 and not self.adaptive:
            notes.append(f"{_FACTOR} has no effect without --hccl-group-buffer-adaptive.")
        if self.adaptive and keys.BUFFER in self.flags.get(DEFAULT, {}):
            notes.append("'default' in --hccl-group-buffer replaces every adaptive size.")
        return notes


def _read(path: str) -> ByGroup:
    from mindspeed_ext.hccl import config_file  # imports PyYAML and pydantic

    return config_file.read(str(path))


def _merge(*weakest_first: ByGroup) -> ByGroup:
    merged: ByGroup = {}
    for source in weakest_first:
        for group, options in source.items():
            merged.setdefault(group, {}).update(options)
    return merged
