"""Pick the flags that `plan` needs out of a launch line."""

import re
import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from mindspeed_ext import megatron_flags, rules
from mindspeed_ext.context_parallel import flags as cp_flags
from mindspeed_ext.dist_train import flags as dist_train_flags
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.expert_groups import flags as expert_flags
from mindspeed_ext.hccl import flags as hccl_flags
from mindspeed_ext.hccl.job import JobShape
from mindspeed_ext.high_availability import flags as replicas
from mindspeed_ext.plan import plan_auto
from mindspeed_ext.process_groups import flags as layout_flags
from mindspeed_ext.tensor_parallel_2d import flags as tp_2d_flags
from mindspeed_ext.utils.flags import flag

MAX_WORLD_SIZE = 262_144
#: Megatron's flags that `plan` reads, besides those of the rulebook and of `JobShape`.
_MEGATRONS = (
    *(*layout_flags.SIZES, *layout_flags.OTHER_AXES, *layout_flags.WEIGHT_SHARDS),
    *("hierarchical_context_parallel_sizes", "cp_comm_type", "use_tp_pp_dp_mapping"),
    *("nccl_communicator_config_path", "calculate_per_token_loss", "disable_bias_linear"),
)
_NEEDED = {*_MEGATRONS, *(field.name for field in fields(JobShape))}
#: The arguments that name a file.
INPUTS = ("auto", "dist_train_config", "mm_model", "hccl_config", "nccl_communicator_config_path")
OUTPUTS = ("write_config", "html")
_PATH_FLAGS = [flag(name) for name in (*INPUTS, *OUTPUTS)]
#: Quoted or escaped text, which is captured, or else a shell comment.
_COMMENT = re.compile(r"""('[^']*'|"(?:\\[\s\S]|[^"\\])*"|\\.)|(?<!\S)#.*""")


def parse(argv: list[str]) -> tuple[Namespace, list[str]]:
    """The flags that `plan` reads, and the words that it passes over."""
    known, unread = _without_variables(words(argv))
    args, passed_over = _parser().parse_known_args(known)
    passed_over += unread
    if args.world_size > MAX_WORLD_SIZE:
        raise ConfigError(f"--world-size {args.world_size} is over the limit of {MAX_WORLD_SIZE}.")
    if args.devices_per_node < 1:
        raise ConfigError(f"--devices-per-node must be at least 1, not {args.devices_per_node}.")
    if axes := layout_flags.other_axes(vars(args)):
        raise ConfigError(f"{flag(axes[0])} adds an axis of ranks that plan cannot show.")
    args.use_distributed_optimizer |= args.zero_stage > 0
    return args, passed_over


def _without_variables(line: list[str]) -> tuple[list[str], list[str]]:
    """Set aside each number that only the rules read, if it is a shell variable."""
    types = megatron_flags.TYPES
    names = (name for name in rules.names() - _NEEDED if types.get(name) in (int, float))
    numbers = set(map(megatron_flags.spelling, names))
    known: list[str] = []
    unread: list[str] = []
    for word in line:
        if "$" in word and word.partition("=")[0] in numbers:
            unread.append(word)
        elif "$" in word and known and known[-1] in numbers:
            unread += [known.pop(), word]
        else:
            known.append(word)
    return known, unread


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
    replicas.add_flags(parser)
    add("--zero-stage", type=int, choices=(0, 1, 2), default=0)
    add("--optimization-level", type=int, choices=(0, 1, 2))
    for name in ("rmsnorm", "swiglu", "rotary-pos-emb"):
        add(f"--use-fused-{name}", action="store_true")
    add("--dist-ckpt-optim-dp-reshardable", action="store_true")
    add("--encoder-seq-length", dest="seq_length", type=int, metavar="X")
    megatron_flags.add_flags(parser, (_NEEDED | rules.names()) & megatron_flags.TYPES.keys())
    return parser
