"""`torchrun ... -m mindspeed_ext.run SCRIPT ARGS`: run an unedited script with the adaptor."""

import importlib
import runpy
import sys
from pathlib import Path

USAGE = "usage: torchrun [options] -m mindspeed_ext.run SCRIPT [ARGS...]"


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(USAGE)
    script = Path(sys.argv[1])
    if not script.is_file():
        sys.exit(f"mindspeed_ext.run: there is no script {script}\n{USAGE}")
    del sys.argv[0]
    # As `python SCRIPT` would, and first: the script's folder may hold the Megatron to patch.
    sys.path.insert(0, str(script.resolve().parent))
    importlib.import_module("mindspeed_ext.megatron_adaptor")
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
