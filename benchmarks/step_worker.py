"""One contender of `step.py`. Each has a process of its own, so none inherits another's tuning."""

import gc
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable
from itertools import accumulate
from unittest import mock

from step_cases import Case

from mindspeed_ext import device
from mindspeed_ext.local_ranks import loopback_environment

DEVICE = device.current().name  # before torch is imported

import torch  # noqa: E402

#: A loss from tokens and labels, and the optimizer's step with the clearing of gradients.
Model = tuple[Callable[[torch.Tensor, torch.Tensor], torch.Tensor], Callable[[], None]]
_LEVELS = {"ours": 2, "stock": 0}
_phases: list[Callable[[], None]] = []


def start(threads: int) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.stdout = sys.stderr  # Only the tables go to standard output.
    torch.set_num_threads(threads)
    os.environ.update(loopback_environment())
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Keeps the profiler's notices out.


def _megatron(case: Case, level: int) -> Model:
    from mindspeed_ext.parity.trainer import Job, Trainer  # isort: split
    from megatron.core import parallel_state

    if torch.distributed.is_initialized():
        parallel_state.destroy_model_parallel()
    else:
        store, backend = torch.distributed.HashStore(), device.current().backend
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    fields = {
        "num_layers": case.layers,
        "hidden_size": case.hidden,
        "ffn_hidden_size": case.ffn,
        "num_attention_heads": case.heads,
        "num_query_groups": case.kv_heads,
        "kv_channels": case.channels,
        "qk_layernorm": case.qk_norm,
        **(
            {"num_moe_experts": case.experts, "moe_router_topk": case.top_k} if case.experts else {}
        ),
        "attention_dropout": case.dropout,
        "hidden_dropout": case.dropout,
        "params_dtype": getattr(torch, case.dtype),
        "bf16": case.dtype == "bfloat16",
    }
    if DEVICE == "cuda":  # There stock has fusions of its own, by torch.compile.
        fields |= {"bias_activation_fusion": True, "cross_entropy_loss_fusion": True}
    flags = {"optimization_level": level}
    job = Job(model=fields, flags=flags, seq_length=case.seq, vocab_size=case.vocab)
    with mock.patch("mindspeed_ext.parity.model.set_initial_weights"):  # It draws on the host.
        trainer = Trainer(job)
    model, optimizer = trainer.models[0], trainer.optimizer
    _initialise(model)
    optimizer.reload_model_params()

    def update() -> None:
        optimizer.step()
        model.zero_grad_buffer()
        optimizer.zero_grad()

    return lambda tokens, labels: model(tokens, None, None, labels=labels).mean(), update


def _transformers(case: Case) -> Model:
    import transformers

    moe = {"num_local_experts": case.experts, "num_experts_per_tok": case.top_k}
    family = "mixtral" if case.experts else "llama"
    if case.qk_norm:
        family = "qwen3_moe" if case.experts else "qwen3"
        moe |= {"num_experts": case.experts, "moe_intermediate_size": case.ffn}
    config = transformers.AutoConfig.for_model(
        family,
        head_dim=case.channels,
        num_hidden_layers=case.layers,
        hidden_size=case.hidden,
        intermediate_size=case.ffn,
        num_attention_heads=case.heads,
        num_key_value_heads=case.kv_heads,
        vocab_size=case.vocab,
        attention_dropout=case.dropout,
        use_cache=False,
        **(moe if case.experts else {}),
    )
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    _initialise(model.to(DEVICE, getattr(torch, case.dtype)).train())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)  # as transformers' Trainer does

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return lambda tokens, labels: model(input_ids=tokens, labels=tokens).loss, update


def _initialise(model: torch.nn.Module) -> None:
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, *((0.0, 0.02) if parameter.dim() > 1 else (1.0, 0.0)))


def release() -> None:
    _phases.clear()
    gc.collect()
    if DEVICE != "cpu":
        torch.get_device_module(DEVICE).empty_cache()


def build(contender: str, case: Case) -> None:
    level = _LEVELS.get(contender)
    loss, update = _transformers(case) if level is None else _megatron(case, level)

    def forward_backward() -> None:
        tokens, labels = torch.randint(case.vocab, (2, case.batch, case.seq), device=DEVICE)
        loss(tokens, labels).backward()

    _phases[:] = forward_backward, update


def _seconds(work: Callable[[], object], clock: str) -> float:
    now, module = getattr(time, clock), torch.get_device_module(DEVICE)
    module.synchronize()
    began = now()
    work()
    module.synchronize()
    return now() - began


def step(clock: str) -> list[float]:
    """Seconds for the forward and backward passes, and for the optimizer."""
    return [_seconds(phase, clock) for phase in _phases]


def peak_bytes() -> int:
    """The most tensor memory that a forward and backward pass holds above what it began with."""
    forward_backward, update = _phases
    if DEVICE == "cpu":
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            forward_backward()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        peak = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    else:
        module = torch.get_device_module(DEVICE)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        forward_backward()
        peak = module.max_memory_allocated() - before
    update()
    return peak


def matmul_rate(dtype: str, clock: str) -> float:
    """FLOP/s of the best of several large products, in `dtype` or fp32, whichever is faster."""
    size = 768 if DEVICE == "cpu" else 8192
    matrices = [
        torch.randn(size, size, device=DEVICE).to(getattr(torch, d)) for d in {dtype, "float32"}
    ]
    return 2 * size**3 / min(_seconds(lambda m=m: m @ m.T, clock) for m in matrices * 8)


def describe() -> str:
    import platform
    from importlib.metadata import version

    from mindspeed_ext.patches import release

    name = platform.machine() + " CPU"
    if DEVICE != "cpu":
        name = torch.get_device_module(DEVICE).get_device_name()
    capability = torch.backends.cpu.get_cpu_capability()
    return (
        f"{name} (host: {capability}, {torch.get_num_threads()} thread), torch {version('torch')}, "
        f"megatron-core {release.version()}"
    )
