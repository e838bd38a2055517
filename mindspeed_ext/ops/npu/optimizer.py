"""AdamW."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.npu.limits import fusable


@torch.no_grad()
def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    **hyper: float,
) -> None:
    beta1, beta2 = hyper["beta1"], hyper["beta2"]
    scalars = (hyper["lr"], hyper["weight_decay"], beta1, beta2, hyper["eps"])
    done = torch.stack(list(steps)).tolist()
    rows = zip(params, grads, exp_avgs, exp_avg_sqs, steps, done, strict=True)
    for param, grad, avg, avg_sq, step, count in rows:
        # The scalars take the dtype of the gradient, and half precision rounds beta2 towards 1.
        if not fusable(param, grad, avg, avg_sq, dtypes=(torch.float32,)):
            portable.adamw([param], [grad], [avg], [avg_sq], [step], **hyper)
            continue
        torch.ops.npu.npu_apply_adam_w(
            beta1**count, beta2**count, *scalars, grad, None, False, False, out=(param, avg, avg_sq)
        )
        step.add_(1)
