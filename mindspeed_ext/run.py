"""`torchrun ... -m mindspeed_ext.run SCRIPT ARGS`: run an unedited script with the adaptor.

The script runs in this module's namespace. A process that it spawns therefore imports this module
as its main one, and gets the adaptor too.
"""

import importlib
import os
import sys
from pathlib import Path

_USAGE = "usage: torchrun [options] -m mindspeed_ext.run SCRIPT [ARGS...]"
_SCRIPT_VARIABLE = "_MINDSPEED_EXT_SCRIPT"


def _take_script() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(_USAGE)
    if not Path(sys.argv[1]).is_file():
        sys.exit(f"mindspeed_ext.run: there is no script {sys.argv[1]}\n{_USAGE}")
    del sys.argv[0]
    os.environ[_SCRIPT_VARIABLE] = os.path.abspath(sys.argv[0])


def _run_script() -> None:
    script = Path(os.environ[_SCRIPT_VARIABLE])
    # As `python SCRIPT` would, and first: the script's folder may hold the Megatron to patch.
    sys.path.insert(0, str(script.resolve().parent))
    importlib.import_module("mindspeed_ext.megatron_adaptor")
    globals().update(__file__=str(script), __doc__=None)
    exec(compile(script.read_bytes(), script, "exec"), globals())


if __name__ == "__main__":
    _take_script()
if __name__ in ("__main__", "__mp_main__"):
    _run_script()
