"""Make this process write files as one on an accelerator does."""

import contextlib
import sys
import threading
from types import ModuleType
from unittest import mock

import torch

_MODULE = "torch_npu.utils.storage"


@contextlib.contextmanager
def tagged(device):
    """Storages carry the name of `device` in archives, though not in messages between ranks."""
    write_archive, one_writer = torch.serialization._save, threading.Lock()

    def with_tag(*args):
        with one_writer, mock.patch("torch.serialization.location_tag", return_value=device):
            write_archive(*args)

    with mock.patch("torch.serialization._save", with_tag):
        yield


class NpuTensor:
    """Pickles as torch_npu 2.7 pickles a tensor, while `torch_npu_names` lasts."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce_ex__(self, protocol):
        _, args = self.tensor.__reduce_ex__(protocol)
        return sys.modules[_MODULE]._rebuild_npu_tensor, (*args[:6], 2)


@contextlib.contextmanager
def torch_npu_names():
    names = "torch_npu", "torch_npu.utils", _MODULE
    sys.modules.update({name: ModuleType(name) for name in names})
    exec("def _rebuild_npu_tensor(*args): ...", vars(sys.modules[_MODULE]))
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
