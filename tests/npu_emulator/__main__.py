"""Start a job on emulated NPUs. Other options, the script and its arguments are torchrun's."""

import argparse
import os
import subprocess
import sys
import tempfile

from torch.distributed.run import get_args_parser

from tests.npu_emulator import host


def main():
    parser = get_args_parser()
    parser.prog, parser.description = "python -m tests.npu_emulator", __doc__
    ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for each in (parser, ours):
        each.add_argument("--counts", metavar="FOLDER", help="write each rank's counts there")
        each.add_argument(
            "--count",
            metavar="FUNCTION",
            default="megatron.training.training.train_step",
            help="the function whose last call is counted (default: %(default)s)",
        )
    args = parser.parse_args()
    if not host.has_wheel():
        parser.error(f"no torch_npu wheel is unpacked in {host.WHEEL}; run `make setup`")
    job = [args.training_script, *args.training_script_args]
    _, options = ours.parse_known_args(sys.argv[1 : -len(job)])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    with tempfile.TemporaryDirectory(prefix="npu-emulator-") as folder:
        env = host.environment(folder, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
        if args.counts:
            env.update(
                NPU_EMULATOR_COUNT=args.count, NPU_EMULATOR_COUNTS=os.path.abspath(args.counts)
            )
        return subprocess.call([*torchrun, "--local-addr=127.0.0.1", *options, *job], env=env)


if __name__ == "__main__":
    sys.exit(main())
