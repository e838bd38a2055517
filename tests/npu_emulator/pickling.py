"""Pickle tensors as arrays: their own pickle calls `torch.load`, which megatron-core wraps."""

import importlib
import io
import pickle
import sys


class _Pickler(pickle.Pickler):
    def reducer_override(self, value):
        torch = sys.modules.get("torch")
        if not (torch and isinstance(value, torch.Tensor)):
            return NotImplemented
        value = value.detach().cpu()
        array = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        return _tensor, (array, value.dtype)


def _tensor(array, dtype):
    return importlib.import_module("torch").from_numpy(array).to(dtype)


def dumps(value):
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
