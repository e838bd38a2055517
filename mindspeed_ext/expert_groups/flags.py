"""The flag that orders the expert groups."""

from argparse import ArgumentParser


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument_group("expert groups").add_argument(
        "--expert-parallel-order",
        metavar="ORDER",
        help="Rank order of the expert groups, fastest axis first. ep-tp-dp-pp puts EP inside "
        "expert TP, so that all-to-all runs between neighbours. Default: the job's order.",
    )
