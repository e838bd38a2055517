"""Attention that stays within each document."""

from argparse import Namespace

from mindspeed_ext.features.base import Feature
from mindspeed_ext.patches.documents import batches, masking, packed, relay
from mindspeed_ext.patching import PatchManager


class DocumentMasking(Feature):
    """At every level, since without it middle pipeline stages attend across documents."""

    name = "documents"
    level = 0

    def prepare_args(self, args: Namespace) -> None:
        batches.note_packing(args)
        if args.reset_attention_mask:
            args.create_attention_mask_in_dataloader = False

    def register_patches(self, patch_manager: PatchManager, args: Namespace) -> None:
        masking.PATCHES.register(patch_manager, when=batches.resets_mask)
        for module in (batches, packed, relay):
            module.PATCHES.register(patch_manager)
