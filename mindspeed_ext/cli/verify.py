"""`mindspeed-ext verify`: hold a job's layout against one process, on a tiny model of its kind."""

import os
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.utils.spelling import nearest

# Before the features load: ranks cannot share an accelerator, and may outnumber the ones here.
os.environ.setdefault("MINDSPEED_EXT_DEVICE", "cpu")

from mindspeed_ext.dist_train import flags as dist_train
from mindspeed_ext.high_availability import flags as replicas
from mindspeed_ext.local_ranks import RankError
from mindspeed_ext.parity import TOLERANCE, Job, Report
from mindspeed_ext.patches import release
from mindspeed_ext.plan import plan_args, plan_dist_train, plan_model, plan_rules
from mindspeed_ext.process_groups import flags as layout_flags
from mindspeed_ext.process_groups import summary
from mindspeed_ext.verify import flags, megatron_parser, real_size, run, shrink, sub_models, tiny


def main(argv: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        job, verbose = prepare(argv, Path(folder))
        try:
            report = run.report(job, verbose)
        except RankError as error:
            print(f"The run failed on {error}", file=sys.stderr)
            return 1
    return show(report)


def prepare(argv: list[str], folder: Path) -> tuple[Job, bool]:
    """Check the job at its real size, and say which tiny job stands in for it."""
    args, ours, passed_over = _parse(argv)
    values = vars(args)
    config, planned = dist_train.read(args), plan_args.parse(argv)
    plan_rules.check(planned[0], config, release.version())
    if args.enable_high_availability:  # the layout has its replicas; a step has no rescue
        replicas.keep_as_instances(args)
        args.enable_high_availability, args.optimizer_replica_num = False, None
    job: Job
    if config:
        plan_dist_train.build(config, *planned)
        passed_over += sub_models.check(config, values)
        job, changes = sub_models.prepare(config, values, ours, folder)
        shape = f"{len(config.models)} sub-models on {job.world_size} ranks"
    else:
        plan_model.build(*planned)
        real_size.check(values)
        small = shrink.shrink(values)
        changes = shrink.changes(values, small)
        job = Job(**tiny.gpt_job_fields(small), flags={name: small[name] for name in ours})
        shape = summary.headline(layout_flags.layout_from(small, job.world_size))
    passed_over += tiny.left_out(values, job)
    if changes:
        print(f"Shrunk to fit {shrink.MOST_RANKS} ranks: {', '.join(changes)}.")
    if passed_over:
        print(f"Not part of the check: {' '.join(passed_over)}")
    print(f"{shape}\n{tiny.describe(job)}", flush=True)
    return job, args.verbose


def show(report: Report) -> int:
    print(f"\nLargest relative error against one process (at most {TOLERANCE:.0e} passes):")
    for kind, (error, where) in report.worst.items():
        print(f"  {kind:<10} {error:8.1e}  {'FAIL' if error > TOLERANCE else 'ok  '}  {where}")
    failures = report.failures()
    print(f"\nMISMATCH in {'; '.join(failures)}" if failures else "\nThe layout matches.")
    return int(bool(failures))


def _parse(argv: list[str]) -> tuple[Namespace, list[str], list[str]]:
    """The flags that are read, the names of the features' among them, and the other flags."""
    parser = ArgumentParser(
        prog="mindspeed-ext verify",
        usage="%(prog)s --world-size N [--verbose] [--freeze NAME...] JOB_FLAGS...",
        description="Train a tiny model of the job's kind under the job's layout and in one "
        "process, and compare the two. Paste the launch line: flags that are not listed here "
        "are named and passed over.",
        allow_abbrev=False,
    )
    ours = flags.add_our_flags(parser)
    parser.add_argument("--world-size", type=int, required=True, metavar="N")
    parser.add_argument("--verbose", action="store_true", help="Show the ranks' own output.")
    parser.add_argument(
        "--freeze",
        nargs="+",
        default=[],
        metavar="NAME",
        help="Do not train the parameters whose checkpoint key contains one of these.",
    )
    flags.add_megatron_flags(parser)
    args, rest = parser.parse_known_args(words := plan_args.words(argv))
    if variables := [word for word in rest if word.startswith("$")]:
        raise ConfigError(f"{variables[0]} was not expanded, so any flags in it would be missing.")
    others = list(dict.fromkeys(word.partition("=")[0] for word in rest if word.startswith("--")))
    if kinds := [flag for flag in others if flag in flags.OTHER_MODELS]:
        raise ConfigError(f"there is no tiny model for {kinds[0]}.")
    if args.optimizer not in (None, "adam", "sgd"):
        raise ConfigError(f"there is no tiny model for --optimizer {args.optimizer}.")
    for flag in others:  # none of Megatron's other flags is this close to one of these
        if close := nearest(flag.replace("_", "-"), parser._option_string_actions, 0.92):
            raise ConfigError(f"there is no flag {flag}; did you mean {close}?")
    if release.has_training():
        values, followed = megatron_parser.read(words)
        vars(args).update(values)
        others = [flag for flag in others if flag not in followed]
    return args, ours, others
