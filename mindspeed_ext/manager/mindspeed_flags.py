"""The names of MindSpeed's flags, to tell users of one that no feature here has registered."""

from collections.abc import Iterable, Mapping
from typing import Any

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.manager.values import name_of
from mindspeed_ext.utils.flags import flag

#: Flags that switch something on with any value but None, False, 0 or "".
_SWITCHES = """
    adaptive-cp-dynamic-attn-mask adaptive-cp-manually-set-mask-list adaptive-cp-only-reschedule
    adaptive-cp-without-coarse adaptive-memory-optimization adaptive-recompute-device-swap
    add-dense-bias aiqos aiqos-enable-roce alibi-diagonal-opposite alibi-fusion-attn-type
    ampipe-tp-sp-comm-overlap apply-rope-in-complex async-log-allreduce attention-mask-on-cpu
    auto-settings automated-pipeline automated-pipeline-perf balanced-moe-experts coc-fused-kernel
    compress-activation compress-optimizer context-parallel-algo context-parallel-kv-cache-policy
    disable-gloo-group dist-train dualpipev-dw-detach enable-backward-overlap-ag-with-matmul
    enable-expert-placement enable-fine-grained-expert-placement enable-overlap-ag-with-matmul
    enable-overlap-matmul-with-rs enable-recompute-layers-per-pp-rank enable-token-rearrange-opt
    enable-zero3 experimental-attention-variant fill-neg-inf fix-router fp8-reuse-quantized-weight
    fsdp2-config-path gemm-gradient-accumulation-fusion hccl-group-buffer hccl-group-buffer-adaptive
    hccl-op-mode jit-compile layerzero megatron-cp-in-bnsd moe-adaptive-recompute-activation
    moe-allgather-overlap-comm moe-alltoall-mc2 moe-alltoall-overlap-comm moe-bmm-mc2
    moe-dynamic-padding moe-fb-overlap moe-no-drop moe-permutation-async-comm moe-tp-extend-ep
    moe-unperm2-mem-optim-swap moe-use-sinkhorn multi-head-latent-attention n-shared-experts
    noisy-gate-policy noop-layers npu-datadump npu-deterministic num-layer-list op-cal-tflops
    optimize-send-recv-comm optimize-vpp-send-recv-comm optimized-mbs-list param-and-grad-buffer-pad
    pipe-experts-multi-stream pipeline-model-parallel-layout pipeline-num-transformer-layers
    pp-schedule-list print-expert-load qad-enable qat-scheme quant-grads quant-states
    recompute-activation-function recompute-in-advance recompute-in-bubble recompute-module-list
    recompute-norm reset-bucket-group-order reuse-fp32-param rope-scaling-type schedules-method
    smart-swap square-alibi-mask swap-attention swap-layer-input swap-optimizer
    te-comparison-with-bf16 te-comparison-with-cpu tp-2d ttp-enabled unaligned-linear use-ascend-coc
    use-ascend-mc2 use-batch-invariant-ops use-cp-send-recv-overlap use-dsa-absorb use-ema
    use-flash-attn-npu-batch-invariant use-fused-lightning-indexer
    use-fused-lightning-indexer-kl-loss use-fused-moe-token-permute-and-unpermute
    use-fused-ring-attention-update use-fused-rmsnorm use-fused-rotary-pos-emb
    use-fused-sparse-flash-attention use-fused-swiglu use-fusion-attn-v2
    use-multiparameter-pipeline-model-parallel use-naive-l2norm use-nanopipe use-nanopipe-swap
    use-nd-matmul use-pipe-experts use-ulysses-allgather-kv variable-seq-lengths virtual-optimizer
"""
#: Flags that switch something on with any other value than this.
_OFF_AT = {
    "adaptive-recompute-device-size": -1,
    "ai-framework": "pytorch",
    "ampipe-degree": 1,
    "attention-mask-type": "causal",
    "compress-dense": "disable",
    "fix-sub-seq-length": -1,
    "moe-model-type": "megatron_moe",
    "moe-zero-memory": "disable",
    "next-tockens": 0,
    "optimization-level": 2,
    "optimizer-selection": "fused_adamw",
    "pre-tockens": 65536,
    "sparse-mode": 0,
}
#: Flags that only tune what another one switches on.
_DETAILS = """
    adaptive-recompute-profiling-step additional-config aiqos-mode aiqos-schedule
    apply-wd-to-qk-layernorm auto-settings-log-level auto-settings-ranks auto-settings-type
    auto-settings-work-dir balanced-moe-hot-expert-num coc-mode coc-parallel-num
    context-parallel-cache-interval cp-window-size ema-decay expert-interval expert-placement-freq
    fine-grained-expert-placement-thre hccl-ep-group-buffer-adaptive-factor hccl-slice-size
    kl-loss-reduction kl-loss-weight kl-temperature layerzero-config master-addr master-port mbs-idx
    moe-adaptive-recompute-activation-scale moe-train-capacity-factor moe-zero-memory-num-layers
    muon-coefficient-type muon-extra-scale-factor muon-fp32-matmul-prec muon-momentum muon-nesterov
    muon-no-split-qkv muon-num-ns-steps muon-scalar-optimizer muon-scale-mode muon-tp-mode
    nd1-dim1-size nd2-dim1-size nnodes no-qad-enable no-use-gmm-fp8 no-use-rts node-rank
    nproc-per-node optimized-mbs-mode pipe-experts-multi-data prof-file profile-level
    profile-record-shapes profile-save-path profile-with-cpu profile-with-memory profile-with-stack
    qad-teacher-load qat-quant-block-size qk-nope-head-dim qk-rope-head-dim
    recompute-activation-function-num-layers recompute-norm-num-layers recompute-type
    rope-scaling-beta-fast rope-scaling-beta-slow rope-scaling-mscale rope-scaling-mscale-all-dim
    rope-scaling-original-max-position-embeddings save-memory-ratio shape-order skip-bias-add
    swap-modules swap-optimizer-times target-nnodes te-gmm-mode tokenizer-name-or-path
    tokenizer-not-use-fast tp-x tp-y trans-hot-expert-group-num ttp-dump-dir
    ttp-dump-timeout-seconds ttp-heartbeat-interval-ms ttp-heartbeat-timeout-ms
    ttp-max-dump-ckpt-to-keep ttp-max-missed-count ttp-save-optimizer ttp-save-rng ttp-server-ip
    ttp-server-port ttp-wait-dump-file-timeout ulysses-degree-in-cp yarn-scaling-factor
"""

_OFF = {name_of(word): off for word, off in (dict.fromkeys(_SWITCHES.split()) | _OFF_AT).items()}
FLAGS = frozenset(f"--{word}" for word in (*_SWITCHES.split(), *_OFF_AT, *_DETAILS.split()))


def switched_on(values: Mapping[str, Any]) -> list[str]:
    """The keys of `values` that would switch on a feature of MindSpeed's."""
    return [name for name, value in values.items() if name in _OFF and _is_on(value, _OFF[name])]


def _is_on(value: Any, off: Any) -> bool:
    return bool(value) and str(value).lower() not in ("false", "0", str(off).lower())


def refuse(names: Iterable[str]) -> None:
    """Raise for those of `names`, which nobody has taken, that are MindSpeed's flags."""
    spelt = (flag(name_of(name)) for name in names)
    if flags := [word for word in dict.fromkeys(spelt) if word in FLAGS]:
        raise ConfigError(
            f"mindspeed_ext does not implement MindSpeed's {', '.join(flags)}. Leave "
            f"{'it' if len(flags) == 1 else 'them'} out, or import mindspeed.megatron_adaptor "
            "first and run beside MindSpeed; see docs/from-mindspeed.md."
        )
