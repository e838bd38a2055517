"""Build stand-ins for the CANN libraries that torch_npu links against. Needs `c++` and `nm`."""

import fcntl
import hashlib
import re
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("cann.cpp")
LINKED = re.compile(r"\b(?:acl|Msprof|Hccl|rt[A-Z])\w*$", re.MULTILINE)
# torch_npu looks up others by name while it runs, so they are strings in its library.
LOOKED_UP = re.compile(rb"acl(?:nn|Create|Destroy|rt\w*Event)\w*(?=\0)")
ALSO_LOOKED_UP = """
    aclSetCompileopt aclrtCtxSetSysParamOpt aclrtGetSysParamOpt aclrtSetSysParamOpt
    aclrtSetOpWaitTimeout aclrtSetOpExecuteTimeOut aclrtSetDeviceSatMode
    aclrtSetStreamFailureMode aclrtSetStreamOverflowSwitch aclrtDestroyStreamForce
    aclrtGetDeviceUtilizationRate aclrtMallocPhysical aclrtFreePhysical aclrtMapMem aclrtUnmapMem
    aclrtReleaseMemAddress HcclGetCommConfigCapability HcclCommDestroy HcclGetCommAsyncError
"""
OTHER_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "opapi")
SUCCEED = "__attribute__((weak)) long {0}(void) {{ return 0; }}\n"
LAUNCH = 'long {0}(void) {{ return launch("{0}"); }}\n'


def libraries(wheel):
    """The folder of the libraries for `wheel`. They are built once, and kept beside it."""
    digest = hashlib.sha256(SOURCE.read_bytes() + Path(__file__).read_bytes()).hexdigest()
    folder = wheel / f"cann-{digest[:12]}"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            _build(wheel / "torch_npu", folder)
            (folder / "built").touch()
    return folder


def _build(package, folder):
    stubs = folder / "stubs.c"
    functions = [(LAUNCH if _launches(name) else SUCCEED).format(name) for name in _names(package)]
    stubs.write_text("long launch(const char*);\n" + "".join(functions))
    _link(folder, "ascendcl", SOURCE, "-x", "c", stubs)
    for name in OTHER_LIBRARIES:
        # A look-up in one of these goes on to the library that it depends on.
        _link(folder, name, "-Wl,--no-as-needed", folder / "libascendcl.so")


def _launches(name):
    is_kernel = name.startswith("aclnn") and not name.endswith("GetWorkspaceSize")
    return is_kernel or "CompileAndExecute" in name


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
