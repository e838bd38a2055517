"""Pick the flags that `plan` needs out of a launch line."""

import re
import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from mindspeed_ext.context_parallel import flags as cp_flags
from mindspeed_ext.dist_train import flags as dist_train_flags
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.expert_groups import flags as expert_flags
from mindspeed_ext.hccl import flags as hccl_flags
from mindspeed_ext.hccl.job import Job
from mindspeed_ext.plan import plan_auto
from mindspeed_ext.process_groups import flags as layout_flags
from mindspeed_ext.tensor_parallel_2d import checks
from mindspeed_ext.tensor_parallel_2d import flags as tp_2d_flags
from mindspeed_ext.utils.flags import flag

MAX_WORLD_SIZE = 262_144
_CHOICES = {
    "moe_token_dispatcher_type": ("allgather", "alltoall", "alltoall_seq", "flex"),
    "moe_router_dtype": ("fp32", "fp64"),
}
#: The arguments that name a file.
INPUTS = ("auto", "dist_train_config", "mm_model", "hccl_config", "nccl_communicator_config_path")
OUTPUTS = ("write_config", "html")
_PATH_FLAGS = [flag(name) for name in (*INPUTS, *OUTPUTS)]
#: Quoted or escaped text, which is captured, or else a shell comment.
_COMMENT = re.compile(r"""('[^']*'|"(?:\\[\s\S]|[^"\\])*"|\\.)|(?<!\S)#.*""")


def parse(argv: list[str]) -> tuple[Namespace, list[str]]:
    """The flags that `plan` reads, and the words that it passes over."""
    args, passed_over = _parser().parse_known_args(words(argv))
    if args.world_size > MAX_WORLD_SIZE:
        raise ConfigError(f"--world-size {args.world_size} is over the limit of {MAX_WORLD_SIZE}.")
    if args.devices_per_node < 1:
        raise ConfigError(f"--devices-per-node must be at least 1, not {args.devices_per_node}.")
    if axes := layout_flags.other_axes(vars(args)):
        raise ConfigError(f"{flag(axes[0])} adds an axis of ranks that plan cannot show.")
    return args, passed_over


def words(argv: list[str]) -> list[str]:
    """Split a launch line that came as one quoted word, and drop `--`, which would hide flags."""
    found: list[str] = []
    for word in argv:
        is_path = found and found[-1] in _PATH_FLAGS
        several = not is_path and re.search(r"(^|\s)--[\w-]+\s|\s--\w", word)
        found += _split(word) if several else [word]
    return [word for word in found if word != "--"]


def _split(line: str) -> list[str]:
    """Not shlex's `comments`, which also start inside a word."""
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", _COMMENT.sub(r"\1", line)))
    except ValueError as error:
        raise ConfigError(f"cannot split the quoted launch line: {error}") from None


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="mindspeed-ext plan",
        usage="%(prog)s --world-size N [--devices-per-node N] [--json] [--html FILE] JOB_FLAGS...",
        description="Check a job's layout and HCCL flags, and show its process groups. "
        "Paste the launch line: flags that are not listed here are passed over.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--world-size", type=int, required=True, metavar="N", help=f"At most {MAX_WORLD_SIZE}.")
    add("--devices-per-node", type=int, default=8, metavar="N", help="Default: 8.")
    add("--nproc-per-node", "--nproc_per_node", metavar="N", help="torchrun's; only compared.")
    add("--json", action="store_true", help="Print JSON, with every rank list, for the table.")
    add("--html", metavar="FILE", help="Also write a page of nodes and ranks.")
    for flags in (expert_flags, cp_flags, tp_2d_flags):
        flags.add_flags(parser)
    hccl_flags.add_option_flags(parser)
    hccl_flags.add_buffer_flags(parser)
    dist_train_flags.add_flags(parser)
    dist_train_flags.add_mm_model(parser)
    plan_auto.add_flags(parser)
    _add_megatron_flags(parser)
    return parser


def _add_megatron_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("Megatron's flags").add_argument
    for name in (*layout_flags.SIZES, *layout_flags.OTHER_AXES, *layout_flags.WEIGHT_SHARDS):
        add(flag(name), type=int, metavar="N")
    add("--hierarchical-context-parallel-sizes", type=int, nargs="+", metavar="N")
    add("--cp-comm-type", nargs="+", metavar="X")
    add("--use-tp-pp-dp-mapping", action="store_true")
    add("--nccl-communicator-config-path", metavar="FILE")
    add("--optimizer", metavar="X")
    for name in checks.SWITCHES:
        add(flag(name), action="store_true")
    add("--ckpt-format", metavar="X")
    add("--encoder-seq-length", dest="seq_length", type=int, metavar="X")
    for field in fields(Job):
        name, default = field.name, field.default
        if default is True:
            add(flag(f"no_{name}"), dest=name, action="store_false")
        elif default is False:
            add(flag(name), action="store_true")
        else:
            add(flag(name), type=type(default), choices=_CHOICES.get(name), metavar="X")
