"""RMSNorm, SwiGLU, rotary embedding, cross entropy and AdamW."""

import torch

from tests.npu_emulator import demand
from tests.npu_emulator.kernels.registry import demand_floats, kernel


@kernel("npu_rms_norm", options="epsilon")
def rms_norm(a):
    demand_floats(a.input)
    demand(2 <= a.input.dim() <= 8, "the input has 2 to 8 dimensions")
    demand(a.gamma.dtype in (a.input.dtype, torch.float32), "gamma is fp32 or as the input")
    demand(a.gamma.shape == a.input.shape[-1:], "gamma spans the last dimension")
    x = a.input.double()
    rstd = (x.square().mean(-1, keepdim=True) + a.epsilon) ** -0.5
    return (x * rstd * a.gamma).to(a.input.dtype), rstd.float()


@kernel("npu_rms_norm_backward")
def rms_norm_backward(a):
    demand_floats(a.dy, a.input)
    normed, scaled = a.input.double() * a.rstd, a.dy.double() * a.gamma
    dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * a.rstd
    return dx.to(a.input.dtype), (a.dy * normed).flatten(0, -2).sum(0).float()


@kernel("npu_swiglu", options="dim")
def swiglu(a):
    demand_floats(a.input)
    demand(a.input.is_contiguous(), "the input is contiguous")
    demand(a.input.dim() <= 8 and a.input.shape[a.dim] % 2 == 0, "the split dimension is even")
    gate, up = a.input.double().chunk(2, a.dim)
    return (gate * gate.sigmoid() * up).to(a.input.dtype)


@kernel("npu_swiglu_backward", options="dim")
def swiglu_backward(a):
    demand_floats(a.grad_output, a.input)
    gate, up = a.input.double().chunk(2, a.dim)
    s = gate.sigmoid()
    halves = (a.grad_output * up * s * (1 + gate * (1 - s)), a.grad_output * gate * s)
    return torch.cat(halves, a.dim).to(a.input.dtype)


def _rotation(size, mode):
    """The matrix that turns each pair of channels by a right angle."""
    quarter, pairs = torch.tensor([[0.0, 1.0], [-1.0, 0.0]]), torch.eye(size // 2)
    return (torch.kron(quarter, pairs) if mode == "half" else torch.kron(pairs, quarter)).double()


@kernel("npu_rotary_mul", options="rotary_mode")
def rotary_mul(a):
    demand_floats(a.input, a.r1, a.r2)
    demand(a.input.dim() == 4 and a.r1.shape == a.r2.shape, "inputs have 4 dimensions")
    s, b, n, d = a.input.shape
    demand(d % 2 == 0 and d < 896, "D is even and below 896")
    demand(a.rotary_mode in ("half", "interleave"), "the mode is half or interleave")
    if a.rotary_mode == "half":
        demand(b < 1000 and n < 1000, "B and N are below 1000")
        demand(a.r1.shape in ((s, 1, 1, d), (s, b, 1, d), (s, b, n, d)), "tables broadcast")
    else:
        demand(b * n < 1000, "B times N is below 1000")
        demand(a.r1.shape == (s, 1, 1, d), "interleaved tables are S11D")
    x = a.input.double()
    return (a.r1 * x + a.r2 * (x @ _rotation(d, a.rotary_mode))).to(a.input.dtype)


@kernel("npu_rotary_mul_backward", options="rotary_mode")
def rotary_mul_backward(a):
    demand_floats(a.grad, a.input)
    grad, x, turn = a.grad.double(), a.input.double(), _rotation(a.r1.shape[3], a.rotary_mode)
    tables = ((grad * t).sum_to_size(a.r1.shape) for t in (x, x @ turn))
    return tuple(t.to(a.input.dtype) for t in (grad * a.r1 + (grad * a.r2) @ turn.T, *tables))


@kernel("npu_cross_entropy_loss", options="reduction")
def cross_entropy_loss(a):
    demand_floats(a.input)
    demand(a.reduction == "none", "the emulator models only per-token losses")
    demand(a.input.dim() == 2 and len(a.input) <= 200_000, "the input is [N, C], N <= 200000")
    demand(a.target.dtype == torch.int64 and a.target.shape == a.input.shape[:1], "int64 [N]")
    demand(0 <= a.target.min() <= a.target.max() < a.input.shape[1], "targets lie in [0, C)")
    log_prob = a.input.double().log_softmax(1).to(a.input.dtype)
    loss = -log_prob[torch.arange(len(log_prob)), a.target]
    return loss, log_prob, loss.new_empty(0), loss.new_empty(0)


@kernel("npu_cross_entropy_loss_backward", options="reduction")
def cross_entropy_loss_backward(a):
    demand_floats(a.grad_loss, a.log_prob)
    hot = torch.nn.functional.one_hot(a.target, a.log_prob.shape[1])
    return ((a.log_prob.double().exp() - hot) * a.grad_loss[:, None]).to(a.log_prob.dtype)


@kernel("npu_apply_adam_w")
def apply_adam_w(a):
    var, m, v = a.out
    demand_floats(a.grad, var, m, v)
    demand(a.grad.shape == var.shape == m.shape == v.shape, "shapes must match")
    demand(1 <= var.dim() <= 8, "tensors have 1 to 8 dimensions")
    demand(not a.amsgrad and not a.maximize, "the emulator models neither amsgrad nor maximize")
    grad = a.grad.double()
    m.copy_(a.beta1 * m.double() + (1 - a.beta1) * grad)
    v.copy_(a.beta2 * v.double() + (1 - a.beta2) * grad * grad)
    m_hat = m.double() / (1 - a.beta1_power * a.beta1)
    v_hat = v.double() / (1 - a.beta2_power * a.beta2)
    var.copy_(
        var.double() * (1 - a.lr * a.weight_decay) - a.lr * m_hat / (v_hat.sqrt() + a.epsilon)
    )
    return var, m, v
