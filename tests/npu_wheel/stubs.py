"""Build stand-ins for the CANN libraries that torch_npu links against. Needs `c++` and `nm`."""

import ctypes
import re
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("cann.cpp")
LINKED = re.compile(r"\b(?:acl|Msprof|Hccl|rt[A-Z])\w*$", re.MULTILINE)
# torch_npu looks up others by name while it runs, so they are strings in its library.
LOOKED_UP = re.compile(rb"acl(?:nn|Create|Destroy|rt\w*Event)\w*(?=\0)")
ALSO_LOOKED_UP = """
    aclSetCompileopt aclrtCtxSetSysParamOpt aclrtGetSysParamOpt aclrtSetSysParamOpt
    aclrtSetOpWaitTimeout aclrtSetOpExecuteTimeOut aclrtSetDeviceSatMode aclrtSynchronizeDevice
    aclrtSetStreamFailureMode aclrtSetStreamOverflowSwitch aclrtSynchronizeStreamWithTimeout
    aclrtDestroyStreamForce aclrtGetDeviceUtilizationRate
    HcclGetRootInfo HcclCommInitRootInfoConfig HcclGetCommConfigCapability HcclCommDestroy
    HcclGetCommAsyncError HcclAllReduce HcclBroadcast HcclReduceScatter HcclAlltoAllV
"""
OTHER_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "opapi")
STUB = '__attribute__((weak)) long {0}(void) {{ return note_call("{0}"); }}\n'


def build(wheel, folder):
    """Write the libraries that `wheel` needs into `folder`."""
    succeed = folder / "succeed.c"
    stubs = map(STUB.format, _names(wheel / "torch_npu"))
    succeed.write_text("long note_call(const char*);\n" + "".join(stubs))
    _link(folder, "ascendcl", SOURCE, "-x", "c", succeed)
    for name in OTHER_LIBRARIES:
        # A look-up in one of these goes on to the library that it depends on.
        _link(folder, name, "-Wl,--no-as-needed", folder / "libascendcl.so")


def _names(package):
    binaries = [*package.glob("_C*.so"), *package.glob("lib/*.so")]
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *binaries], text=True)
    strings = LOOKED_UP.findall((package / "lib" / "libtorch_npu.so").read_bytes())
    names = {*LINKED.findall(listing), *map(bytes.decode, strings), *ALSO_LOOKED_UP.split()}
    kernels = {name.removesuffix("GetWorkspaceSize") for name in names if name.startswith("aclnn")}
    return names | kernels | {f"{kernel}GetWorkspaceSize" for kernel in kernels}


def _link(folder, name, *inputs):
    library = f"lib{name}.so"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library}"]
    subprocess.check_call(["c++", *flags, *inputs, "-o", folder / library])


def called():
    """Inside a process that uses the stubs: the names of those that it has called."""
    stub_calls = ctypes.CDLL("libascendcl.so").stub_calls
    stub_calls.restype = ctypes.c_char_p
    return set(stub_calls().decode().split())
