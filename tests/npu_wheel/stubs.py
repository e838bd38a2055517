"""Build stand-ins for the CANN libraries that torch_npu links against. Needs `c++` and `nm`."""

import re
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("cann.cpp")
CANN_SYMBOL = re.compile(r"\b(?:acl|Msprof|Hccl|rt[A-Z])\w*$", re.MULTILINE)
LOOKED_UP_AT_RUN_TIME = {
    "aclrtSetOpWaitTimeout",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetStreamFailureMode",
    "aclrtSetStreamOverflowSwitch",
    "aclrtSynchronizeStreamWithTimeout",
    "aclrtCtxSetSysParamOpt",
    "aclSetCompileopt",
    "aclrtDestroyStreamForce",
    "aclrtGetSysParamOpt",
    "aclrtSetSysParamOpt",
    "aclrtSynchronizeDevice",
    "aclrtGetDeviceUtilizationRate",
}
EMPTY = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "opapi")


def build(wheel, folder):
    """Write the libraries that `wheel` needs into `folder`."""
    package = wheel / "torch_npu"
    binaries = [*package.glob("_C*.so"), *package.glob("lib/*.so")]
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *binaries], text=True)
    names = set(CANN_SYMBOL.findall(listing)) | LOOKED_UP_AT_RUN_TIME
    succeed = folder / "succeed.cpp"
    succeed.write_text(
        "".join(f'extern "C" __attribute__((weak)) int {n}() {{ return 0; }}\n' for n in names)
    )
    _link(folder, "ascendcl", SOURCE, succeed)
    for name in EMPTY:
        # A look-up in one of these goes on to the library that it depends on.
        _link(folder, name, "-Wl,--no-as-needed", folder / "libascendcl.so")


def _link(folder, name, *inputs):
    library = f"lib{name}.so"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{library}"]
    subprocess.check_call(["c++", *flags, *inputs, "-o", folder / library])
