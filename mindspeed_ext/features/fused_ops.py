"""Megatron's layers and optimizer on the operators of `mindspeed_ext.ops`."""

from argparse import ArgumentParser, Namespace
from typing import ClassVar

from mindspeed_ext import device, settings
from mindspeed_ext.features.base import Feature
from mindspeed_ext.megatron_flags import CUDA_GRAPHS
from mindspeed_ext.patches.attention import drop_dataloader_mask
from mindspeed_ext.patches.fused_ops import (
    attention,
    clipping,
    cpu,
    experts,
    loss,
    main_params,
    mlp,
    norm,
    optimizer,
    permutation,
    rope,
    syncs,
)
from mindspeed_ext.patching import PatchManager


def _captures_graphs(args: Namespace) -> bool:
    names = CUDA_GRAPHS.split()
    return any(getattr(args, name, None) not in (None, False, "none") for name in names)


class FusedFeature(Feature):
    """On from level 1, or at any level by its MindSpeed flag. Decided anew on every call."""

    level = 1
    flag: ClassVar[str | None] = None
    #: False if it moves parameters or waits for the device, which a captured graph cannot follow.
    suits_cuda_graphs: ClassVar[bool] = True

    def register_args(self, parser: ArgumentParser) -> None:
        # Megatron's own parser already has --use-flash-attn.
        if self.flag and self.flag not in parser._option_string_actions:
            parser.add_argument_group(f"mindspeed_ext: {self.name}").add_argument(
                self.flag, action="store_true", help=f"{self.__doc__} On by default from level 1."
            )

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        for patch_set in self.patch_sets:
            patch_set.register(patch_manager, when=self._is_on_now)

    def is_on(self, args: Namespace) -> bool:
        if not self.suits_cuda_graphs and _captures_graphs(args):
            return False
        return self.in_level(args) or self._flag_given(args)

    def _flag_given(self, args: Namespace) -> bool:
        return bool(self.flag and getattr(args, self.flag[2:].replace("-", "_"), False))

    def _is_on_now(self) -> bool:
        return self.is_on(settings.get())


class FlashAttention(FusedFeature):
    """Attention that never stores the scores."""

    name = "flash-attention"
    flag = "--use-flash-attn"
    patch_sets = (attention.PATCHES,)

    def is_on(self, args: Namespace) -> bool:
        backend = getattr(getattr(args, "attention_backend", None), "name", "auto")
        if backend == "auto":
            return super().is_on(args)
        return backend in ("flash", "fused") or self._flag_given(args)

    def prepare_args(self, args: Namespace) -> None:
        if self.is_on(args):
            drop_dataloader_mask(args)


class FusedRMSNorm(FusedFeature):
    """RMSNorm as one operator."""

    name = "fused-rmsnorm"
    flag = "--use-fused-rmsnorm"
    patch_sets = (norm.PATCHES,)


class FusedSwiGLU(FusedFeature):
    """SwiGLU as one operator."""

    name = "fused-swiglu"
    flag = "--use-fused-swiglu"
    patch_sets = (mlp.PATCHES,)


class FusedRope(FusedFeature):
    """Rotary position embedding as one operator."""

    name = "fused-rope"
    flag = "--use-fused-rotary-pos-emb"
    patch_sets = (rope.PATCHES,)


class FusedExperts(FusedFeature):
    """Token permutation, and all local experts as one grouped product."""

    name = "fused-experts"
    patch_sets = (experts.PATCHES, permutation.PATCHES)


class FusedLoss(FusedFeature):
    """The vocabulary-parallel loss, without an fp32 copy of the logits."""

    name = "fused-loss"
    patch_sets = (loss.PATCHES,)


class FusedAdamW(FusedFeature):
    """The optimizer's step on whole buffers, not on each parameter."""

    name = "fused-adamw"
    patch_sets = (optimizer.PATCHES, clipping.PATCHES, main_params.PATCHES)
    suits_cuda_graphs = False


class FewerSyncs(FusedFeature):
    """Fetch the values that a training step checks together."""

    name = "fewer-syncs"
    patch_sets = (syncs.PATCHES,)
    suits_cuda_graphs = False


class CpuTuning(FusedFeature):
    """Reuse freed memory, and multiply in fp32 where half precision is emulated."""

    name = "cpu-tuning"
    patch_sets = (cpu.PATCHES,)

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        if device.current().name == "cpu":
            super().register_patches(patch_manager, args)
