"""What a stretch of a program costs on the device, by source line.

launches            calls of CANN's kernels, each of which may run more than one on hardware
synchronisations    the host waits for a stream, an event or the device
HCCL calls, bytes   in groups of more than one rank; the bytes are each call's input
slow operators      those that CANN runs on the AICPU, compiles (aclop) or leaves to the host
peak bytes          the most that the allocator was asked for at once, above the start
"""

import contextlib
import json
import os
import sys
import weakref
from collections import Counter, defaultdict
from pathlib import Path

import torch

_PACKAGES = ("/mindspeed_ext/", "/mindspeed/", "/megatron/")
_PLUMBING = (
    "mindspeed_ext/patching/",
    "mindspeed_ext/device/",
    "mindspeed_ext/run.py",
    "mindspeed_ext/patches/agreement/",
)


class Counts:
    def __init__(self):
        #: For each kind, the amounts by (source line, name).
        self.by_line = defaultdict(Counter)
        #: The most elements that each slow operator was given.
        self.slow_sizes = Counter()
        self._live, self._live_bytes, self._highest = Counter(), 0, 0
        self._storages = weakref.WeakSet()
        self._forward_lines = {}

    def total(self, kind):
        return self.by_line[kind].total()

    def _hold(self, storage, name):
        if storage not in self._storages:
            self._storages.add(storage)
            self._change((self._line(), name), storage.nbytes())
            weakref.finalize(storage, self._change, (self._line(), name), -storage.nbytes())

    def _change(self, key, size):
        self._live[key] += size
        self._live_bytes += size
        if self._live_bytes > self._highest:
            self._highest, self.by_line["peak bytes"] = self._live_bytes, +self._live

    def _line(self):
        """The innermost line of the program. A built-in backward pass gets its forward's."""
        frame, node = sys._getframe(), torch._C._current_autograd_node()
        while frame and frame.f_code.co_name != "_engine_run_backward":
            path = frame.f_code.co_filename
            start = max(map(path.rfind, _PACKAGES)) + 1
            if start and not path.startswith(_PLUMBING, start):
                return f"{path[start:]}:{frame.f_lineno}"
            if frame.f_code.co_name == "custom_backward":
                break
            frame = frame.f_back
        if node is None:
            return "elsewhere"
        return f"backward of {self._forward_lines.get(node._sequence_nr(), node.name())}"

    def as_json(self):
        lines = {
            kind: [[n, *key] for key, n in c.most_common()] for kind, c in self.by_line.items()
        }
        totals = {kind: self.total(kind) for kind in list(self.by_line)}
        return {"totals": totals, "slow sizes": self.slow_sizes, "lines": lines}


_current = None


def add(kind, name, amount=1):
    if _current:
        _current.by_line[kind][_current._line(), name] += amount


def add_slow(name, elements):
    if _current:
        add("slow operators", name)
        _current.slow_sizes[name] = max(_current.slow_sizes[name], elements)


def add_results(name, inputs, results):
    """Note where an operator's autograd node and its new tensors were made."""
    if _current:
        if any(tensor.requires_grad for tensor in inputs):
            node = torch._C._autograd._get_sequence_nr() - 1
            _current._forward_lines.setdefault(node, _current._line())
        old = {tensor.untyped_storage()._cdata for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in results):
            if storage._cdata not in old:
                _current._hold(storage, name)


def _requested(statistic):
    return torch.npu.memory_stats()[f"requested_bytes.all.{statistic}"]


@contextlib.contextmanager
def counting():
    global _current
    torch.npu.init()
    torch.npu.reset_peak_memory_stats()
    before = _requested("current")
    _current = counts = Counts()
    try:
        yield counts
    finally:
        _current, counts._highest = None, float("inf")
        # Operators' own temporaries, less what was there at the start and has been freed.
        rest = _requested("peak") - before - counts.total("peak bytes")
        counts.by_line["peak bytes"]["elsewhere", "other"] = rest


def write_each_call(function, instance, args, kwargs):
    """A wrapt wrapper: after each call, this rank's file holds that call's counts."""
    with counting() as counts:
        result = function(*args, **kwargs)
    folder = Path(os.environ["NPU_EMULATOR_COUNTS"])
    folder.mkdir(parents=True, exist_ok=True)
    report, name = counts.as_json(), f"rank{os.environ['RANK']}"
    (folder / f"{name}.json").write_text(json.dumps(report))
    with open(folder / f"{name}.txt", "w") as text:
        for kind, rows in report["lines"].items():
            print(f"{kind}: {report['totals'][kind]}", file=text)
            text.writelines(f"{amount:12}  {line}  {what}\n" for amount, line, what in rows)
    return result
