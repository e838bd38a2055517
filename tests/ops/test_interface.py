import subprocess
import sys

import pytest
import torch

from mindspeed_ext import ops
from mindspeed_ext.errors import ConfigError

X = torch.zeros(4, 2, 3, 8)
PACKED, ROWS = X[:, 0], X[:, 0, 0]
ADAM = dict(lr=1.0, beta1=0.9, beta2=0.9, eps=1.0, weight_decay=0.0)


def attend(q=X, kv=X, **options):
    return ops.attention(q, kv, kv, scale=1.0, **options)


BAD_CALLS = {
    "g dividing n": lambda: attend(kv=X[:, :, :2]),
    "without b if packed": lambda: attend(cu_seqlens_q=[0, 4]),
    "rise from 0 to 4": lambda: attend(PACKED, PACKED, cu_seqlens_q=[0, 3]),
    "must rise": lambda: attend(PACKED, PACKED, cu_seqlens_q=[0, 3, 2, 4]),
    "same number": lambda: attend(PACKED, PACKED, cu_seqlens_q=[0, 4], cu_seqlens_kv=[0, 1, 4]),
    "take no mask": lambda: attend(PACKED, PACKED, cu_seqlens_q=[0, 4], mask=X.bool()),
    "must be boolean": lambda: attend(mask=torch.zeros(4, 4)),
    "broadcast to": lambda: attend(mask=torch.zeros(2, 3, 4, 4).bool()),
    "at least -1": lambda: attend(window=(-2, 0)),
    "dropout must lie": lambda: attend(dropout_p=1.0),
    "match the last dimension": lambda: ops.rms_norm(X, torch.ones(3), 1e-5),
    "must be even": lambda: ops.swiglu(X[..., :7]),
    "even r <= d": lambda: ops.rope(X, X, X),
    "no gradient": lambda: ops.rope(X, *torch.ones(2, 4, 1, 1, 8, requires_grad=True)),
    "do not split 4 rows": lambda: ops.grouped_linear(ROWS, [ROWS, ROWS], [1, 2]),
    "one count": lambda: ops.grouped_linear(ROWS, [ROWS], [1, 3]),
    "routing map": lambda: ops.permute(ROWS, ROWS[:2].bool()),
    "an order": lambda: ops.unpermute(ROWS, torch.arange(3), 4),
    "one target a row": lambda: ops.cross_entropy(ROWS, torch.arange(3)),
    "smoothing must lie": lambda: ops.cross_entropy(ROWS, torch.arange(4), label_smoothing=1.0),
    "one length": lambda: ops.adamw([X], [X], [X], [X], [], **ADAM),
    "unknown op backend": lambda: ops.use_body("tpu").__enter__(),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_bad_arguments_are_named(cause):
    with pytest.raises(ConfigError, match=cause):
        BAD_CALLS[cause]()


def test_use_body_nests_and_restores():
    with ops.use_body("npu"):
        with ops.use_body(None):
            assert ops._backend(X).__name__ == "mindspeed_ext.ops.portable"
        assert ops._backend(X).__name__ == "mindspeed_ext.ops.npu"
    assert ops._backend(X).__name__ == "mindspeed_ext.ops.portable"


def test_needs_neither_megatron_nor_torch_npu():
    code = (
        "import sys, torch; from mindspeed_ext import ops; ops.swiglu(torch.ones(2));"
        "sys.exit(bool({'megatron', 'torch_npu'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
